// What a job that only evaluates prints and writes.
#pragma once

#include "config/job.h"
#include "plan/plan.h"
#include "report/records.h"

namespace shardfit {

// Writes eval_results.json into the job's folder, and adds the same to all_results.json and to the job's trackers.
// Throws RunError.
void report_evaluation(const Job& job, const Plan& plan, const EvaluationRecord& record);

}  // namespace shardfit
