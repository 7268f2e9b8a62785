// What preference training needs settled before its run.
#pragma once

#include <optional>

#include "launch/engine.h"
#include "tuning/tuned_model.h"

namespace shardfit {

// The weights that the reference model's log-probabilities come from. Empty if the job has none, or starts from those.
// Throws UserError.
std::optional<WeightIndex> index_reference(const PreparedJob& prepared, const TunedModel& tuned, bool show_progress);

// A resumed run keeps its checkpoint's batch, and so the KL rows that went with that.
void keep_mismatches(Job& job);

}  // namespace shardfit
