// Whether a job has the routers' auxiliary loss.
#pragma once

#include "tuning/tuned_model.h"

namespace shardfit {

// Sets model.tuning.router_loss: to the job's weight, or without one to config.json's. Throws UserError.
void choose_router_loss(const TuningSettings& settings, TunedModel& model);

}  // namespace shardfit
