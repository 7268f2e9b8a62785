// A plan in plain words.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plan/cluster.h"

namespace shardfit {

// What a plan's text calls it. Its JSON has name_of().
std::string_view label_of(Category category);

// Each reads the figures of `plan`, which are complete.
std::vector<std::string> list_reasons(const Problem& problem, const Plan& plan, bool rows_assumed);
std::vector<std::string> list_warnings(const Problem& problem, const Plan& plan);

// One entry for each tier that is too small, itemised for the rank or node that lacks the most.
std::vector<std::string> list_shortfalls(const Cluster& cluster, const Outcome& outcome);

}  // namespace shardfit
