// The value of every honoured key: the job file's, then the command line's, then a DeepSpeed file's, else the default.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "config/command_line.h"
#include "config/job.h"
#include "config/keys.h"
#include "config/problems.h"

namespace shardfit::config {

// Invariant: a value that failed its key's check has been reported, is broken(), and reads as the default. Checks
// across keys pass over broken ones, so that one mistake gives one message.
class Settings {
 public:
  // Reads the job file too. Throws UserError if that cannot be parsed.
  Settings(const CommandLine& line, Problems& problems);

  const Value* given(std::string_view key) const;  // Null if the key is left to its default, or broken.
  bool broken(std::string_view key) const { return broken_.contains(key); }

  std::string text(std::string_view key) const;
  bool flag(std::string_view key) const;
  double number(std::string_view key) const;
  int64_t integer(std::string_view key) const { return static_cast<int64_t>(number(key)); }
  std::vector<std::string> list(std::string_view key) const;

  Path path(std::string_view key) const;  // With ~/ expanded.
  // Relative to the working folder; beside the job file if it is only there.
  Path input_path(std::string_view key) const;

  // Takes a DeepSpeed file's literal for `key`, or reports that it disagrees with an explicit value.
  void adopt(std::string_view key, const Value& literal);
  // Sets `key`, whatever it was.
  void replace(std::string_view key, Value value);

  // The key as written, with its origin; for a key left to its default, the job file stands as the origin.
  Value cite(std::string_view key) const;
  void refuse(std::string_view key, std::string_view message);

  std::map<std::string, std::string> origins() const;
  const std::vector<std::string>& without_effect() const { return without_effect_; }

 private:
  const Key* known_key(const Value& value);
  void account_for(const Key& key, Value value);
  bool check(const Key& key, Value& value);
  bool check_choice(const Key& key, Value& value);
  bool check_sizes(const Key& key, const Value& value);

  Problems& problems_;
  Path job_file_;
  std::map<std::string_view, Value> values_;  // By the names in the key table.
  std::set<std::string_view> broken_;
  std::vector<std::string> without_effect_;
};

// "learning_rate is 1e-4 at job.yaml:7", for a message.
std::string stated(const Value& value);

}  // namespace shardfit::config
