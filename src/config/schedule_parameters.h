// Which parameters each learning-rate schedule takes.
#pragma once

#include "config/job.h"
#include "config/problems.h"

namespace shardfit::config {

// Checks `parameters` (lr_scheduler_kwargs, or DeepSpeed's scheduler.params; a map or empty) against
// `schedule.type`, and stores them in `schedule`. DeepSpeed's "auto" ones are left out.
void read_schedule_parameters(const Value& parameters, double learning_rate, ScheduleSettings& schedule,
                              Problems& problems);

}  // namespace shardfit::config
