// What the search may choose from. Memory alone decides this, so that speed never lowers the precision.
#pragma once

#include <vector>

#include "plan/cluster.h"

namespace shardfit {

// The job's stage, or all that differ if it names none. Rising.
std::vector<int> stages_to_try(const Cluster& cluster);

// Sharded over all ranks, with the gradients that the job asks for, or else fp32 ones.
Placement base_placement(const Cluster& cluster, int stage, const SweepLimits& limits);

// The same with bf16 gradients, where they are allowed and save more than their ring costs.
Placement narrowed(const Cluster& cluster, const Placement& wide);

// The same in the shard groups that the job asks for, where they divide the ranks and the stage shards anything.
Placement grouped_as_asked(const Job& job, Placement placement);

// The share of the state that may be offloaded where `least` must be: a little more, for longer sweeps.
double with_offload_slack(double least);

struct Options {
  std::vector<Placement> placements;  // Stages and shard groups, each with its gradient type. Empty if none fits.
  double most_offloaded = 0;          // The share of the state, unless the job's file allows offload for speed.
};

// `leanest` are the limits of the shortest sweeps that will be tried.
Options list_options(const Cluster& cluster, const SweepLimits& leanest);

}  // namespace shardfit
