#include "base/json.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json_object.h"
#include "base/text.h"
#include "base/text_decoder.h"

namespace shardfit {
namespace {

// nlohmann's own builder searches an ordered object for each key that it adds, and copies the object as it grows.
class JsonBuilder : public Json::json_sax_t {
 public:
  JsonBuilder(std::string_view text, const std::string& source) : text_(text), source_(source) {}

  Json take() { return std::move(values_.back()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& text) override { return add(text); }
  bool key(string_t& text) override { return add(text); }
  bool binary(binary_t& /*value*/) override { return false; }  // Not in JSON text.
  bool start_object(std::size_t /*size*/) override { return open(); }
  bool start_array(std::size_t /*size*/) override { return open(); }

  bool end_array() override {
    const auto first = values_.begin() + starts_.back();
    return close(Json::array_t(std::make_move_iterator(first), std::make_move_iterator(values_.end())));
  }

  bool end_object() override {
    constexpr int kMaxKeys = 100'000;  // Whoever looks one up still searches them all.
    const std::ptrdiff_t keys = (std::ssize(values_) - starts_.back()) / 2;
    if (keys > kMaxKeys) {
      throw UserError(fmt::format("{}: an object has more than {} keys. Check that this is the right file.", source_,
                                  with_commas(kMaxKeys)));
    }
    std::vector<std::pair<std::string, Json>> members;
    members.reserve(keys);
    for (auto key = values_.begin() + starts_.back(); key != values_.end(); key += 2) {
      members.emplace_back(std::move(key->get_ref<std::string&>()), std::move(key[1]));
    }
    return close(object_of(std::move(members)));
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception& error) override {
    const bool overflow = dynamic_cast<const Json::out_of_range*>(&error) != nullptr;
    throw_json_error(text_, source_, byte, overflow ? "a number is too large for a double" : error.what());
  }

 private:
  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (std::ssize(starts_) > kMaxJsonDepth) {
      throw UserError(fmt::format("{}: values are nested more than {} deep. Check that this is the right file.",
                                  source_, kMaxJsonDepth));
    }
    starts_.push_back(std::ssize(values_));
    return true;
  }

  bool close(Json container) {
    values_.erase(values_.begin() + starts_.back(), values_.end());
    starts_.pop_back();
    return add(std::move(container));
  }

  std::string_view text_;
  const std::string& source_;
  std::vector<Json> values_;            // The items so far of all open containers. An object's keys are among them.
  std::vector<std::ptrdiff_t> starts_;  // Where each open container's are.
};

}  // namespace

void throw_json_error(std::string_view text, const std::string& source, std::size_t byte, std::string_view reason) {
  const std::string_view before = text.substr(0, byte == 0 ? 0 : byte - 1);
  const std::size_t column = before.size() - (before.rfind('\n') + 1) + 1;
  // nlohmann's text is "[id] parse error at ...: syntax error while ... - the cause; last read: <any bytes>".
  reason = reason.substr(0, reason.find("; last read"));
  if (const std::size_t dash = reason.find(" - "); dash != std::string_view::npos) reason.remove_prefix(dash + 3);
  throw UserError(fmt::format("{}:{}:{}: this is not valid JSON: {}. Correct the file at or just before that place.",
                              source, std::ranges::count(before, '\n') + 1, column, reason));
}

Json parse_json(std::string_view text, const std::string& source) {
  JsonBuilder builder(text, source);
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return builder.take();
}

Json read_json_object(const Path& path) {
  Json value = parse_json(read_decoded(path, mib(16)), path.string());
  if (!value.is_object()) {
    throw UserError(
        fmt::format("{}: expected a JSON object ({{...}}), but found {}. Check that this is the right file.",
                    path.string(), value.type_name()));
  }
  return value;
}

void write_json(const Path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n");
}

}  // namespace shardfit
