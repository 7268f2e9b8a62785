// The words of a command line, sorted into a job file and settings.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "config/keys.h"
#include "config/problems.h"

namespace shardfit::config {

struct CommandLine {
  Path job_file;                // Empty if there is none.
  std::vector<Value> settings;  // In the order given. Keys may be unknown.
};

CommandLine parse_command_line(const std::vector<std::string>& arguments, const KeyTable& keys, Problems& problems);

bool has_job_extension(const std::string& word);

}  // namespace shardfit::config
