// Who this process is among the ranks of a job, and where they meet.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace shardfit {

// Sends one text to all ranks, and returns those of all, in rank order.
using ShareText = std::function<std::vector<std::string>(const std::string&)>;

constexpr const char* kLoopback = "127.0.0.1";

struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int node = 0;  // From 0, without gaps. The ranks of one node share its memory.
  // False if the launcher does not say which ranks are together, as mpirun across hosts does not. `node` is then 0, and
  // has to come from the host names that the ranks share: see nodes_by_host().
  bool node_known = true;
  bool one_machine = true;  // No rank is elsewhere, so nothing listens beyond loopback.

  std::string address = kLoopback;  // Of the store through which the ranks find each other.
  int port = 0;
  bool launcher_serves_store = false;  // Otherwise rank 0 does.
  std::optional<int> listener;         // From our own launcher: a socket that is already bound to `port`, on loopback.
  std::string attempt = "0";           // torchrun's store outlives a restart, and so do its keys.

  std::string host_of_rank_0() const { return one_machine ? kLoopback : address; }
};

}  // namespace shardfit
