// Which of a job's state is held in a narrower format than it computes with.
#pragma once

#include "tuning/tuned_model.h"

namespace shardfit {

// Sets the formats in `model.tuning`, from the job's keys and from how the model's files are quantised. As with
// bitsandbytes, only the frozen matrices of the layers are packed. `trains` is false for a job that only computes.
// Throws UserError if packed weights would have to be trained.
void choose_formats(const Job& job, bool trains, TunedModel& model);

}  // namespace shardfit
