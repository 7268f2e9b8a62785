// Chooses the placement.
#pragma once

#include <optional>

#include "plan/race.h"

namespace shardfit {

// The fastest among the options (plan/options.h) that offload hardly more state than must be. Where the job's file
// allows offload, more may leave if that saves over 5% of the step's time. If nothing fits, the leanest placement.
Choice search(const Cluster& cluster);

// The stage, shard groups, gradient type and limits of `earlier`, with the tiers fitted afresh. Empty if the job no
// longer allows them, or if they do not fit or offload more than `fresh`, the search's choice.
std::optional<Choice> choose_again(const Cluster& cluster, const Placement& earlier, const Choice& fresh);

}  // namespace shardfit
