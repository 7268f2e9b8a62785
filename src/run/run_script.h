// Starts a user's script as the `deepspeed` command would, with python/deepspeed_api ahead of any installed DeepSpeed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/job.h"
#include "launch/programs.h"

namespace shardfit {

struct ScriptLaunch {
  enum class Kind { kFile, kModule, kProgram };

  std::vector<std::string> script;  // And its arguments.
  Kind kind = Kind::kFile;
  bool passes_local_rank = true;

  std::optional<Path> hostfile;
  std::string include;
  std::string exclude;
  std::optional<int> nodes;
  std::optional<int> node_rank;  // Set if the user starts shardfit on each node.
  std::string master_address;
  std::optional<int> master_port;
  std::vector<std::string> ssh_options;

  ResourceSettings resources;  // Only `nproc` and `device` count.
  int64_t silence_seconds = 0;
  ProgramVariables variables;        // For the ranks.
  std::vector<std::string> options;  // As they were typed, for the other nodes.
};

// Returns the exit status. Throws UserError.
int run_script(ScriptLaunch launch);

}  // namespace shardfit
