// run_info.json: what `shardfit report` shows of a run beyond its logs and its plan.
#pragma once

#include "config/job.h"
#include "plan/plan.h"

namespace shardfit {

constexpr const char* kRunInfoFile = "run_info.json";

// Writes the run's name, its resolved settings and the lengths of its rows into the job's output folder.
void write_run_info(const Job& job, const Plan& plan, const Workload& workload);

}  // namespace shardfit
