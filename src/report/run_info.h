// plan.json and run_info.json: what `shardfit report` shows of a run beyond its logs.
#pragma once

#include "base/json.h"
#include "checkpoint/output_folder.h"
#include "config/job.h"
#include "plan/plan.h"

namespace shardfit {

constexpr const char* kPlanFile = "plan.json";

// Writes the plan, the run's name, its resolved settings and the lengths of its rows into the job's output folder.
void write_run_info(const Job& job, const Plan& plan, const Workload& workload);

// The resolved_settings() that it has written there. Throws UserError.
Json recorded_settings(const Path& folder);

}  // namespace shardfit
