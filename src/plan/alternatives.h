// What to change when a job does not fit.
#pragma once

#include <string>
#include <vector>

#include "plan/cluster.h"

namespace shardfit {

// Each entry makes the job fit, which has been checked by fitting it again. Entries are flags to append to the
// command, except for a change of the DeepSpeed file. `hardware` is as it was probed or described.
std::vector<std::string> find_alternatives(const Problem& problem, const Hardware& hardware);

// What make_plan() would say of `fits`, without its search.
bool can_fit(const Job& job, const ModelSpec& spec, const Workload& workload, const Hardware& hardware,
             const Tuning& tuning);

}  // namespace shardfit
