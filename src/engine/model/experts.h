// The forward and backward of arch/experts.h.
#pragma once

#include "arch/experts.h"
#include "model/branch.h"

namespace shardfit {

// What the routers tell train/router_load.h, and what it tells them. Only the compute stream touches it.
struct RouterTally {
  bool counting = false;  // Forwards add to the two below.
  Tensor picks;           // [layers, E], fp32: how often each expert was picked.
  Tensor scores;          // [E], fp32: summed over tokens and layers.
  Tensor d_scores;        // [E], fp32: the gradient that each token's scores have. Undefined: no auxiliary loss.
};

std::unique_ptr<BranchRunner> make_experts(const ExpertsSpec& spec);  // `spec` outlives it.

}  // namespace shardfit
