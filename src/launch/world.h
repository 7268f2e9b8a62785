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

// The machines of a job on each of which the user starts shardfit once, and shardfit starts the ranks.
struct Nodes {
  int count = 1;
  int index = 0;
  std::string address;  // Of node 0. These two are set only for several nodes.
  int port = 0;
  bool one_machine = true;  // Also if several meet on loopback.
};

// What torchrun, deepspeed, an MPI launcher or srun says. Empty if none started this process.
// Throws UserError for variables that are incomplete or contradict each other.
std::optional<World> world_from_environment();

// From NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT, or the same with PET_ before them. Throws UserError.
Nodes nodes_from_environment();

std::string host_name();

// Each rank's node, given each rank's host_name(). Hosts are numbered in the order of their first ranks.
std::vector<int> nodes_by_host(const std::vector<std::string>& hosts);

}  // namespace shardfit
