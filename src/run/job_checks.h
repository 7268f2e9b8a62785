// What can be said of a job only once its inputs are read and its ranks are known.
#pragma once

#include <optional>
#include <string>

#include "launch/engine.h"
#include "plan/plan.h"

namespace shardfit {

// A warning, if a DeepSpeed schedule ends before the run does. Throws UserError if the settings leave no step.
std::optional<std::string> schedule_ends_early(const Job& job, const Workload& workload, int ranks);

// The problem and its remedies, if InfoNCE would have no negative for any anchor. `examples` are those to train on.
std::optional<std::string> lacks_negatives(const Job& job, const Examples& examples, int ranks);

// For a job that only evaluates or predicts. The results in a run's folder are that run's, so this throws UserError if
// output_dir holds one and the job has another model.
void check_judges_result(const PreparedJob& prepared);

}  // namespace shardfit
