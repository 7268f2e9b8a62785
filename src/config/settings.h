// The value of every honoured key: the job file's, then the command line's, then a DeepSpeed file's, else the default.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "config/job.h"
#include "config/keys.h"
#include "config/problems.h"

namespace shardfit::config {

// Invariant: a value that failed its key's check has been reported, is broken(), and reads as the default. Checks
// across keys pass over broken ones, so that one mistake gives one message.
class Settings {
 public:
  // Reads the job file too, and sets the variables of its ENV. Throws UserError if the file cannot be parsed.
  Settings(const std::vector<std::string>& arguments, const KeyTable& keys, Problems& problems);

  const KeyTable& keys() const { return keys_; }

  const Value* given(std::string_view key) const;  // Null if the key is left to its default, or broken.
  bool broken(std::string_view key) const { return broken_.contains(key); }

  std::string text(std::string_view key) const;
  bool flag(std::string_view key) const;
  double number(std::string_view key) const;
  int64_t integer(std::string_view key) const { return static_cast<int64_t>(number(key)); }
  std::vector<std::string> list(std::string_view key) const;
  // A map in the job file, in JSON text or in a .json file. Has no items if it is absent, or after reporting it.
  Value map(std::string_view key, std::string_view expected);

  Path path(std::string_view key) const;  // With ~/ expanded.
  // Relative to the working folder; beside the job file if it is only there.
  Path input_path(std::string_view key) const { return locate(text(key)); }
  Path locate(const std::string& written) const;

  // Takes a DeepSpeed file's literal for `key`, or reports that it disagrees with an explicit value.
  void adopt(std::string_view key, const Value& literal);
  // Sets `key`, whatever it was.
  void replace(std::string_view key, Value value);
  // For a default that follows from other keys.
  void set_default(std::string_view key, std::string text) { defaults_[declared(key).name] = std::move(text); }
  // Lists those of the space-separated `keys` that are given as without effect. They then read as their defaults.
  void set_aside(std::string_view keys);

  // The key as written, with its origin; for a key left to its default, the job file stands as the origin.
  Value cite(std::string_view key) const;
  void refuse(std::string_view key, std::string_view message);
  void require(std::string_view key, std::string_view remedy);

  // Refuses those of the space-separated `keys`, none of them honoured, that are switched on: in this job they matter.
  void refuse_ignored(std::string_view keys, std::string_view remedy);
  // Warns if `key`, which is not honoured, is switched on: its name promises more than it does.
  void warn_of_ignored(std::string_view key, std::string_view message);

  // As errors, or as one warning.
  void report_unknown_keys(bool allowed);
  // Puts the list of keys without effect first among the notes.
  void report_keys_without_effect();

  // The job file, and those that its keys name as holding more settings.
  const std::vector<Path>& files() const { return files_; }
  Path add_file(Path path) { return files_.emplace_back(std::move(path)); }

  const std::map<std::string_view, Value>& all_given() const { return values_; }

 private:
  const Key& declared(std::string_view name) const;
  void account_for(const Key& key, Value value);
  bool check(const Key& key, Value& value);
  bool check_choice(const Key& key, Value& value);
  bool check_sizes(const Key& key, const Value& value);

  const KeyTable& keys_;
  Problems& problems_;
  Path job_file_;
  std::vector<Path> files_;
  std::map<std::string_view, Value> values_;  // By the names in the key table.
  std::map<std::string_view, std::string> defaults_;
  std::set<std::string_view> broken_;
  std::map<std::string_view, Value> ignored_;  // Switched on, but not acted on.
  std::vector<Value> unknown_;
  std::vector<std::string> without_effect_;
};

// "learning_rate is 1e-4 at job.yaml:7", for a message.
std::string stated(const Value& value);

}  // namespace shardfit::config
