#include "data/json_value.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

namespace shardfit {
namespace {

// Receives nlohmann's parsing events.
class Builder {
 public:
  explicit Builder(Json& root) : slot_(&root) {}

  bool null() { return put(nullptr); }
  bool boolean(bool value) { return put(value); }
  bool number_integer(Json::number_integer_t value) { return put(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return put(value); }
  bool number_float(double value, const std::string& text) {
    if (text.find_first_of(".eE") != std::string::npos) return put(value);
    return put(Json::binary(std::vector<std::uint8_t>(text.begin(), text.end())));
  }
  bool string(std::string& text) { return put(std::move(text)); }
  bool binary(Json::binary_t& /*bytes*/) { return false; }  // JSON text has none.
  bool start_array(std::size_t /*size*/) { return open(Json::array()); }
  bool start_object(std::size_t /*size*/) { return open(Json::object()); }
  bool end_array() { return close(); }
  bool end_object() { return close(); }

  bool key(std::string& name) {
    if (open_.back()->size() == kMaxJsonKeys) {
      throw JsonFault(fmt::format("an object has more than {} keys, which is the limit", kMaxJsonKeys), 0);
    }
    slot_ = &(*open_.back())[name];
    return true;
  }

  bool parse_error(std::size_t bytes_read, const std::string& /*token*/, const std::exception& error) {
    // nlohmann's text is "[id] parse error at ...: syntax error while ... - the cause; last read: <any bytes>".
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find("; last read"));
    const std::size_t dash = reason.find(" - ");
    throw JsonFault(std::string(dash == std::string_view::npos ? "a number is too large" : reason.substr(dash + 3)),
                    std::max<std::size_t>(bytes_read, 1) - 1);
  }

 private:
  bool put(Json value) {
    if (!open_.empty() && open_.back()->is_array()) slot_ = &open_.back()->emplace_back();
    *slot_ = std::move(value);
    return true;
  }

  bool open(Json container) {
    if (open_.size() == kMaxJsonDepth) {
      throw JsonFault(fmt::format("values are nested more than {} deep, which is the limit", kMaxJsonDepth), 0);
    }
    put(std::move(container));
    open_.push_back(slot_);
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  Json* slot_;               // Where the latest value went, or after a key where the next one goes.
  std::vector<Json*> open_;  // Outermost first. Only the last one grows, so the others do not move.
};

void write_python(const Json& value, std::optional<int> indent, int depth, std::string& out) {
  const auto new_line = [&](int level) {
    if (indent) out.append("\n").append(level * *indent, ' ');
  };
  if (value.is_binary()) {
    out.append(value.get_binary().begin(), value.get_binary().end());
  } else if (value.is_number_float()) {
    const std::string digits = fmt::format("{}", value.get<double>());
    out.append(digits).append(digits.find_first_of(".e") == std::string::npos ? ".0" : "");
  } else if (!value.is_structured() || value.empty()) {
    out += value.dump();
  } else {
    out += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      if (item != value.begin()) out += indent ? "," : ", ";
      new_line(depth + 1);
      if (value.is_object()) out.append(Json(item.key()).dump()).append(": ");
      write_python(*item, indent, depth + 1, out);
    }
    new_line(depth);
    out += value.is_object() ? '}' : ']';
  }
}

}  // namespace

Json parse_data_json(std::string_view text) {
  Json value;
  Builder builder(value);
  Json::sax_parse(text, &builder);
  return value;
}

std::string python_json(const Json& value, std::optional<int> indent) {
  std::string text;
  write_python(value, indent, 0, text);
  return text;
}

const Json& member(const Json& value, std::string_view name) {
  static const Json absent;
  const auto found = value.find(name);
  return found == value.end() ? absent : *found;
}

bool is_blank(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

}  // namespace shardfit
