// The answer to "what can I tune on this?": the methods side by side.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace shardfit {

struct MethodPlan {
  std::string name;
  std::string flags;         // That make the command line a job of this method.
  std::optional<Plan> plan;  // With the job's own rows. Empty if the method is refused.
  std::string refusal;
  std::optional<Plan> longest;  // With the longest rows that fit, if any do.
};

// At least one method has a plan. Both end with a newline.
std::string methods_text(const std::vector<MethodPlan>& methods, const ModelSpec& spec);
std::string methods_json(const std::vector<MethodPlan>& methods);

}  // namespace shardfit
