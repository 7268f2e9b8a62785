#include "train/fault_injection.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace shardfit {

FaultInjection::FaultInjection(const ModelLayout& layout, int rank) {
  constexpr const char* kVariable = "SHARDFIT_INFINITE_GRADIENT";
  std::vector<std::string> fields = split_list(environment(kVariable).value_or(""));
  if (fields.empty()) return;
  fields.resize(4);
  const std::vector<Group>& groups = layout.trained.groups;
  for (int group = 0; group < std::ssize(groups) && element_.group < 0; ++group) {
    const auto segment = std::ranges::find(groups[group].segments, fields[0], &Segment::name);
    if (segment != groups[group].segments.end()) element_ = {group, segment->offset};
  }
  const auto chosen_rank = parse_integer(fields[1]);
  const auto first = parse_integer(fields[2]);
  const auto last = parse_integer(fields[3]);
  if (element_.group < 0 || !chosen_rank || !first || !last) {
    throw UserError(
        fmt::format("{}: expected a trained tensor's name, a rank, a first and a last step, with commas "
                    "between them. Unset it, unless this is a test.",
                    kVariable));
  }
  if (*chosen_rank != rank) return;
  first_step_ = *first;
  last_step_ = *last;
  log_warning(fmt::format("{} is set, so steps {} to {} are made to fail.", kVariable, *first, *last));
}

}  // namespace shardfit
