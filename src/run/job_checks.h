// What can be said of a job only once its rows are counted and its ranks are known.
#pragma once

#include <optional>
#include <string>

#include "plan/plan.h"

namespace shardfit {

// A warning, if a DeepSpeed schedule ends before the run does. Throws UserError if the settings leave no step.
std::optional<std::string> schedule_ends_early(const Job& job, const Workload& workload, int ranks);

// The problem and its remedies, if InfoNCE would have no negative for any anchor. `examples` are those to train on.
std::optional<std::string> lacks_negatives(const Job& job, const Examples& examples, int ranks);

}  // namespace shardfit
