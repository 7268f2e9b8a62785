// What `plan` for a job and `plan` for a model share.
#pragma once

#include "cli/arguments.h"
#include "config/methods.h"
#include "run/preparation.h"

namespace shardfit {

int ranks_to_plan_for(const ResourceSettings& resources);
Hardware hardware_to_plan_for(const Job& job);

// Enough samples for some full steps.
RowCounts assume_counts(const BatchSettings& batch, int ranks);

// Rows of text, as long as the job allows.
Workload assume_workload(const Job& job, RowCounts counts, std::vector<std::string>& warnings);

// Reads the data, if it and the tokenizer are here. The plan's warnings include those of the inputs.
Plan plan_job(Preparation& inputs);

// Prints `methods` side by side, each as the job of `arguments` with its flags. Returns the exit status.
int plan_methods(const Arguments& arguments, Dialect dialect, const std::vector<MethodFlags>& methods, bool as_json);

}  // namespace shardfit
