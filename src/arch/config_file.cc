#include "arch/config_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/text_decoder.h"

namespace shardfit {
namespace {

constexpr double kLargestNumber = 1e30;  // Well inside fp32.

bool is_positive(const Json& value) {
  return value.is_number() && value.get<double>() >= 1 / kLargestNumber && value.get<double>() <= kLargestNumber;
}

std::string describe(const Json& value) {
  if (value.is_string()) return in_quotes(value.get_ref<const std::string&>());
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  return value.dump();
}

}  // namespace

ConfigFile::ConfigFile(const Path& path) : path_(path), object_(std::make_shared<Json>(read_json_object(path))) {}

ConfigFile::ConfigFile(Path path, std::string prefix, std::shared_ptr<const Json> object)
    : path_(std::move(path)), prefix_(std::move(prefix)), object_(std::move(object)) {}

std::vector<ConfigFile> ConfigFile::read_list(const Path& path) {
  const auto list = std::make_shared<const Json>(parse_json(read_decoded(path, mib(16)), path.string()));
  if (!list->is_array() || !std::ranges::all_of(*list, &Json::is_object)) {
    throw UserError(path.string() + ": it must hold a list of objects. Correct it, or download the model again.");
  }
  std::vector<ConfigFile> items;
  for (const Json& item : *list) items.push_back({path, fmt::format("[{}].", items.size()), {list, &item}});
  return items;
}

std::vector<std::string> ConfigFile::keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_->items()) keys.push_back(key);
  return keys;
}

const Json* ConfigFile::find(const std::string& key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

const Json& ConfigFile::require(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) reject(key, "is missing");
  return *value;
}

bool ConfigFile::is_null(const std::string& key) const { return object_->contains(key) && !has(key); }

bool ConfigFile::is_set(const std::string& key) const { return has(key) && *find(key) != false && *find(key) != 0; }

ConfigFile ConfigFile::with(const std::string& key, const Json& value) const {
  auto changed = std::make_shared<Json>(*object_);
  (*changed)[key] = value;
  return {path_, prefix_, std::move(changed)};
}

int64_t ConfigFile::integer(const std::string& key, int64_t least, int64_t most,
                            std::optional<int64_t> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = require(key);
  // Compared as doubles, because a value from 2^63 on would wrap.
  if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
      value.get<double>() > static_cast<double>(most)) {
    expected(key, fmt::format("a whole number from {} to {}", with_commas(least), with_commas(most)));
  }
  return value.get<int64_t>();
}

double ConfigFile::number(const std::string& key) const {
  const Json& value = require(key);
  if (!value.is_number()) expected(key, "a number");
  return value.get<double>();
}

double ConfigFile::positive(const std::string& key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = require(key);
  if (!is_positive(value)) expected(key, "a positive number, from 1e-30 to 1e30");
  return value.get<double>();
}

double ConfigFile::non_negative(const std::string& key, double fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_number() || value->get<double>() < 0 || value->get<double>() > kLargestNumber) {
    expected(key, "a number from 0 to 1e30");
  }
  return value->get<double>();
}

double ConfigFile::probability(const std::string& key, double fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_number() || value->get<double>() < 0 || value->get<double>() >= 1) {
    expected(key, "a number from 0 to below 1");
  }
  return value->get<double>();
}

bool ConfigFile::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) expected(key, "true or false");
  return value->get<bool>();
}

std::string ConfigFile::text(const std::string& key, const std::string& fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_string()) expected(key, "a string");
  return value->get<std::string>();
}

std::vector<std::string> ConfigFile::texts(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &Json::is_string)) expected(key, "a list of strings");
  return value->get<std::vector<std::string>>();
}

std::vector<std::string> ConfigFile::text_or_texts(const std::string& key) const {
  return require(key).is_string() ? std::vector{text(key, "")} : texts(key);
}

std::vector<int64_t> ConfigFile::integers(const std::string& key, int64_t least, int64_t most) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  const auto fits = [&](const Json& each) { return each.is_number_integer() && each >= least && each <= most; };
  if (!value->is_array() || !std::ranges::all_of(*value, fits)) {
    expected(key, fmt::format("a list of whole numbers from {} to {}", with_commas(least), with_commas(most)));
  }
  return value->get<std::vector<int64_t>>();
}

std::vector<double> ConfigFile::numbers(const std::string& key, int64_t count) const {
  const Json& given = require(key);
  const Json value = given.is_number() ? Json(std::vector(count, given.get<double>())) : given;
  const auto fits = [](const Json& each) { return each.is_number() && std::abs(each.get<double>()) <= kLargestNumber; };
  if (!value.is_array() || std::ssize(value) != count || !std::ranges::all_of(value, fits)) {
    expected(key, "a list of " + counted(count, "number"));
  }
  return value.get<std::vector<double>>();
}

std::vector<double> ConfigFile::positives(const std::string& key, int64_t count) const {
  const Json& value = require(key);
  if (!value.is_array() || std::ssize(value) != count || !std::ranges::all_of(value, is_positive)) {
    expected(key, "a list of " + counted(count, "positive number"));
  }
  return value.get<std::vector<double>>();
}

std::optional<ConfigFile> ConfigFile::section(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) expected(key, "an object ({...}) or null");
  if (value->empty()) return std::nullopt;
  return ConfigFile(path_, prefix_ + key + ".", {object_, value});
}

std::string ConfigFile::about(std::string_view problem) const { return fmt::format("{}: {}", path_.string(), problem); }

void ConfigFile::reject(const std::string& key, std::string_view predicate) const {
  throw UserError(about(fmt::format("{} {}. Correct it, or download the model again.", full_name(key), predicate)));
}

void ConfigFile::expected(const std::string& key, std::string_view what) const {
  reject(key, fmt::format("is {}, but must be {}", describe(require(key)), what));
}

}  // namespace shardfit
