// A plan for people and for scripts.
#pragma once

#include <string>

#include "plan/plan.h"

namespace shardfit {

// The table, the bars, the reasons and the estimates; for a job that does not fit, the shortfalls and alternatives.
// Ranks that are alike share an entry. Plan::warnings are left to the caller. Ends with a newline.
std::string plan_text(const Plan& plan, const ModelSpec& spec);

// One JSON object, as `plan --json` prints it and `train` saves it. Ends with a newline.
std::string plan_json(const Plan& plan);

}  // namespace shardfit
