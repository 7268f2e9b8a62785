// What 8-bit AdamW and QLoRA would do for a job that does not fit, or that offloads. They change what is learned, so a
// plan only offers them.
#pragma once

#include "run/preparation.h"

namespace shardfit {

// Adds to the plan's `savings` and `alternatives` those that make the job fit, or its steps faster. `hardware` is as
// make_plan() was given it.
void offer_savings(const Preparation& inputs, const Workload& workload, const Hardware& hardware, Plan& plan);

}  // namespace shardfit
