// Which parts of a model that reads images are trained, and how fast.
#pragma once

#include "tuning/tuned_model.h"

namespace shardfit {

// Whether the job freezes the tower, the merger or the language model that `tensor` belongs to.
bool is_in_frozen_part(const ModelSpec& spec, const TuningSettings& settings, const std::string& tensor);

bool is_in_merger(const ModelSpec& spec, const TuningSettings& settings, const std::string& tensor);

// Gives the tensors of the tower and of the merger, and their adapters, the job's learning rates for those.
void choose_tower_rates(const Job& job, TunedModel& model);

}  // namespace shardfit
