// Keeps each CPU rank on cores of its own, and so its memory, which it touches first, on their NUMA node.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "launch/world.h"

namespace shardfit {

// Those of `cpus` that fall to one of `ranks` ranks. They are dealt in runs, in which NUMA nodes, sockets and the
// hardware threads of a core stay together. `topology` is laid out like /sys/devices/system/cpu.
std::vector<int> share_of_cpus(const std::vector<int>& cpus, int rank, int ranks, const Path& topology);

// A collective, through `share`. Binds the calling thread, and those that it starts later, but only if the node's ranks
// may all use the same processors, and fill them with `threads` each. So two jobs on one machine load every core alike.
// Never under SHARDFIT_BIND=0, or if OpenMP has been told where to place its threads.
void bind_to_cores(const World& world, int threads, const ShareText& share);

}  // namespace shardfit
