#include "config/value.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/text.h"

namespace shardfit::config {

std::optional<double> Value::number() const {
  std::string digits(trim(text));
  if (digits.starts_with('+')) digits.erase(0, 1);
  if (!digits.starts_with('_')) std::erase(digits, '_');  // 10_000, as in YAML and Python.
  double result = 0;
  const char* end = digits.data() + digits.size();
  const auto [rest, error] = std::from_chars(digits.data(), end, result);
  if (error != std::errc() || rest != end || !std::isfinite(result)) return std::nullopt;
  return result;
}

std::optional<bool> Value::flag() const {
  const std::string word = lower(trim(text));
  if (is_one_of(word, "true t yes y on 1")) return true;
  if (is_one_of(word, "false f no n off 0")) return false;
  return std::nullopt;
}

const Value* Value::find(std::string_view key) const {
  const auto found = std::ranges::find(items, key, &Value::name);
  return !is_map() || found == items.end() || found->kind == Kind::kNull ? nullptr : &*found;
}

std::string Value::shown() const {
  if (is_scalar()) return in_quotes(text);
  return is_map() ? "a map of keys" : kind == Kind::kList ? "a list" : "nothing";
}

Value scalar(std::string name, std::string_view origin, std::string text) {
  return {
      .kind = Value::Kind::kScalar, .name = std::move(name), .origin = std::string(origin), .text = std::move(text)};
}

std::string printable(std::string_view name) {
  const std::string quoted = in_quotes(name);
  return name.empty() ? quoted : quoted.substr(1, quoted.size() - 2);
}

bool is_one_of(std::string_view word, std::string_view words) {
  const std::vector<std::string> known = split_list(words, ' ');
  return std::ranges::find(known, word) != known.end();
}

std::string alternatives(std::string_view words) {
  std::vector<std::string> items = split_list(words, ' ');
  if (items.size() < 2) return std::string(words);
  const std::string last = items.back();
  items.pop_back();
  return join(items) + " or " + last;
}

bool Range::holds(const Value& value) const {
  const std::optional<double> number = value.number();
  if (!number) return false;
  return (open_low ? *number > low : *number >= low) && (open_high ? *number < high : *number <= high) &&
         (!whole || *number == std::floor(*number));
}

std::string Range::described() const {
  const std::string start = fmt::format("a {}number {} {}", whole ? "whole " : "", open_low ? "above" : "from",
                                        with_commas(static_cast<std::int64_t>(low)));
  if (high == kNoLimit) return open_low ? start : start + " up";
  return fmt::format("{} to {}{}", start, open_high ? "below " : "", with_commas(static_cast<std::int64_t>(high)));
}

}  // namespace shardfit::config
