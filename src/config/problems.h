// Collects what is wrong with a job, so that the user can correct all of it at once.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "config/value.h"

namespace shardfit::config {

class Problems {
 public:
  // These throw once there are so many problems that the input is probably not a job at all.
  void add(std::string message);                           // The message starts with its place.
  void add(const Value& value, std::string_view message);  // "job.yaml:7: key: message".

  // "job.yaml:7: key: expected `what`, but found ...", then `hint`.
  void expected(const Value& value, std::string_view what, std::string_view hint = "");

  // Throws one UserError that lists them all.
  void throw_if_any() const;

  // What the user should know of a job that runs all the same. A warning starts as add() does.
  void warn(const Value& value, std::string_view message);
  std::vector<std::string> warnings;
  std::vector<std::string> notes;

 private:
  std::vector<std::string> messages_;
};

}  // namespace shardfit::config
