// What a launcher says of the job's ranks and nodes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/world.h"

namespace shardfit {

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
