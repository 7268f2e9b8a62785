#include "base/json_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/text.h"

namespace shardfit {
namespace {

// nlohmann's own builder searches an ordered object for each key that it adds, and copies the object as it grows.
class JsonBuilder {
 public:
  explicit JsonBuilder(JsonRules rules) : rules_(rules) {}

  Json take() { return std::move(values_.back()); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(Json::number_integer_t value) { return add(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return add(value); }
  bool number_float(double value, const std::string& text) {
    if (!rules_.spellings || text == python_float(value)) return add(value);
    return add(Json::binary(std::vector<std::uint8_t>(text.begin(), text.end())));
  }
  bool string(std::string& text) { return add(std::move(text)); }
  bool key(std::string& text) { return add(std::move(text)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }  // Not in JSON text.
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }

  bool end_array() {
    const auto first = values_.begin() + starts_.back();
    return close(Json::array_t(std::make_move_iterator(first), std::make_move_iterator(values_.end())));
  }

  bool end_object() {
    constexpr std::size_t kFewKeys = 100'000;
    const std::size_t keys = (values_.size() - starts_.back()) / 2;
    if (rules_.few_keys && keys > kFewKeys) {
      throw JsonFault(fmt::format("an object has more than {} keys", with_commas(kFewKeys)));
    }
    JsonMembers members;
    members.reserve(keys);
    for (auto key = values_.begin() + starts_.back(); key != values_.end(); key += 2) {
      members.emplace_back(std::move(key->get_ref<std::string&>()), std::move(key[1]));
    }
    Json object = object_of(std::move(members));
    if (rules_.unique_keys && object.size() != keys) throw JsonFault("a name occurs twice in it");
    return close(std::move(object));
  }

  static bool parse_error(std::size_t bytes_read, const std::string& /*token*/, const std::exception& error) {
    throw JsonFault(std::string(json_error_cause(error.what())), std::max<std::size_t>(bytes_read, 1) - 1);
  }

 private:
  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (starts_.size() == kMaxJsonDepth) {
      throw JsonFault(fmt::format("values are nested more than {} deep, which is the limit", kMaxJsonDepth));
    }
    starts_.push_back(std::ssize(values_));
    return true;
  }

  bool close(Json container) {
    values_.erase(values_.begin() + starts_.back(), values_.end());
    starts_.pop_back();
    return add(std::move(container));
  }

  JsonRules rules_;
  std::vector<Json> values_;            // The items so far of all open containers. An object's keys are among them.
  std::vector<std::ptrdiff_t> starts_;  // Where each open container's are.
};

}  // namespace

Json parse_json_text(std::string_view text, JsonRules rules) {
  JsonBuilder builder(rules);
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true, rules.comments);
  return builder.take();
}

Json object_of(JsonMembers members) {
  Json::object_t object;  // A vector, which copies its values as it grows.
  object.reserve(members.size());
  std::unordered_map<std::string_view, Json*> places;
  for (auto& [name, value] : members) {
    Json*& place = places[name];
    if (place == nullptr) place = &object.emplace_back(name, nullptr).second;
    *place = std::move(value);
  }
  return object;
}

std::string python_float(double value) {
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

// The text is "[id] parse error at ...: syntax error while ... - the cause; last read: <any bytes>".
std::string_view json_error_cause(std::string_view what) {
  if (what.starts_with("[json.exception.out_of_range")) return "a number is too large";
  what = what.substr(0, what.find("; last read"));
  const std::size_t dash = what.find(" - ");
  return dash == std::string_view::npos ? what : what.substr(dash + 3);
}

std::string_view json_token(std::string_view text) {
  const char first = text.front();
  if (first == '"' || first == '\'') {
    std::size_t at = 1;
    while (at < text.size() && text[at] != first && text[at] != '\n') at += text[at] == '\\' ? 2 : 1;
    return text.substr(0, at + 1);
  }
  if (first == '#' || text.starts_with("//")) return text.substr(0, text.find('\n'));
  if (!text.starts_with("/*")) return text.substr(0, 1);
  const std::size_t end = text.find("*/", 2);
  return end == std::string_view::npos ? text : text.substr(0, end + 2);
}

std::size_t size_of_json_value(std::string_view text) {
  int64_t depth = 0;
  for (std::size_t at = 0; at < text.size();) {
    const char first = text[at];
    if (first == '"' || first == '\'') {
      at += json_token(text.substr(at)).size();
      // At a line's end a quote is missing, and the brackets that follow mean nothing.
      if (at < text.size() && (depth == 0 || text[at - 1] == '\n')) return at;
      continue;
    }
    ++at;
    if (first == '{' || first == '[') ++depth;
    if ((first == '}' || first == ']') && --depth == 0) return at;
  }
  return std::string_view::npos;
}

}  // namespace shardfit
