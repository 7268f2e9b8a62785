// Typed access to config.json, with errors that name the file and the key.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace shardfit {

// One JSON object of the file. A null value counts as absent. A value of the wrong type or range throws UserError.
class ConfigFile {
 public:
  explicit ConfigFile(const Path& path);
  static std::vector<ConfigFile> read_list(const Path& path);  // Of a file that holds a list of objects.

  std::vector<std::string> keys() const;

  bool has(const std::string& key) const { return find(key) != nullptr; }
  bool is_null(const std::string& key) const;  // The key is there, and says null.
  bool is_set(const std::string& key) const;   // It has a value other than false and 0.

  // Without a fallback, the key is required.
  int64_t integer(const std::string& key, int64_t least, int64_t most, std::optional<int64_t> fallback = {}) const;
  double number(const std::string& key) const;
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  double non_negative(const std::string& key, double fallback) const;
  double probability(const std::string& key, double fallback) const;  // From 0 to below 1.
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<std::string> text_or_texts(const std::string& key) const;
  std::vector<int64_t> integers(const std::string& key, int64_t least, int64_t most) const;  // None if absent.
  std::vector<double> numbers(const std::string& key, int64_t count) const;  // One stands for that many alike.
  std::vector<double> positives(const std::string& key, int64_t count) const;

  std::optional<ConfigFile> section(const std::string& key) const;  // Empty also for {}.
  ConfigFile with(const std::string& key, const Json& value) const;

  Path folder() const { return path_.parent_path(); }
  std::string about(std::string_view problem) const;  // `problem` with the file's name in front.
  std::string full_name(const std::string& key) const { return prefix_ + key; }

  // `predicate` continues a sentence that starts with the key, such as "is 3, but must be even".
  [[noreturn]] void reject(const std::string& key, std::string_view predicate) const;

 private:
  ConfigFile(Path path, std::string prefix, std::shared_ptr<const Json> object);

  const Json* find(const std::string& key) const;
  const Json& require(const std::string& key) const;
  [[noreturn]] void expected(const std::string& key, std::string_view what) const;

  Path path_;
  std::string prefix_;  // "rope_scaling." in that section.
  std::shared_ptr<const Json> object_;
};

}  // namespace shardfit
