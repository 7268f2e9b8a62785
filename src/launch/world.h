// Who this process is among the ranks of a job, and where they meet.
#pragma once

#include <optional>
#include <string>

namespace shardfit {

struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int node = 0;

  std::string address = "127.0.0.1";  // Of the store through which the ranks find each other.
  int port = 0;
  bool launcher_serves_store = false;  // Otherwise rank 0 does.
  std::optional<int> listener;         // From our own launcher: a socket that is already bound to `port`, on loopback.
  std::string attempt = "0";           // torchrun's store outlives a restart, and so do its keys.
};

// What torchrun, or a launcher that sets the same variables, says. Empty if none started this process.
// Throws UserError for variables that are incomplete or contradict each other.
std::optional<World> world_from_environment();

}  // namespace shardfit
