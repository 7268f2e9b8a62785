// The two placements that take no search: the one that the job's files name, and the leanest.
#pragma once

#include "plan/cluster.h"

namespace shardfit {

// On a pooled CPU node, moves to the host's budget what the rows take, or with `literal` what the files put there.
Hardware divide_pool(const Problem& problem, Hardware hardware, bool literal);

// What the job's files say to the letter: their stage, shard groups and tiers, and a sweep for each micro-batch.
Outcome literal_outcome(const Cluster& cluster);

// The placement that takes the least memory. If it does not fit, none does. Takes microseconds.
Outcome leanest_outcome(const Cluster& cluster);

}  // namespace shardfit
