// Chooses the placement.
#pragma once

#include "plan/cluster.h"

namespace shardfit {

// On a pooled CPU node, moves to the host's budget what the rows take, or with `literal` what the files put there.
Hardware divide_pool(const Problem& problem, Hardware hardware, bool literal);

// What the job's files say to the letter: their stage and tiers, and a sweep for each micro-batch.
Outcome literal_outcome(const Cluster& cluster);

// The placement that takes the least memory. If it does not fit, none does. Takes microseconds.
Outcome leanest_outcome(const Cluster& cluster);

struct Choice {
  Outcome outcome;
  StepShape shape;
};

// In order of preference: nothing offloaded; the same with bf16 gradients; layer inputs offloaded; state offloaded, and
// hardly more of it than must be. Among those, the fastest. If nothing fits, the leanest.
Choice search(const Cluster& cluster);

// The stage, gradient type and limits of `earlier`, with the tiers fitted afresh. Empty if the job no longer allows
// them, or if they do not fit or offload more than `fresh`, the search's outcome.
std::optional<Choice> choose_again(const Cluster& cluster, const Placement& earlier, const Outcome& fresh);

}  // namespace shardfit
