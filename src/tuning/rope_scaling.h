// A job's rope_scaling, as a change to the model's config.json. A saved model has it there, and an adapter beside it.
#pragma once

#include <vector>

#include "arch/model_spec.h"
#include "base/json.h"
#include "config/job.h"

namespace shardfit {

// The model in `folder`, with the job's scaling, or else with the one that its `adapters` were trained with. Leaves
// that scaling in the job, complete, or none if the model is long enough as it is. Throws UserError.
ModelSpec read_scaled_model(const Path& folder, const std::vector<Path>& adapters, Job& job);

// These two take a complete scaling, and do nothing if there is none.
void apply_rope_scaling(const RopeScaling& scaling, Json& config);
void record_rope_scaling(const RopeScaling& scaling, const Path& adapter);

}  // namespace shardfit
