// What a job's rows show about its model.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dataset/dataset.h"

namespace shardfit {

// A warning if any row is longer than the model was made for.
std::optional<std::string> rows_pass_positions(const Dataset& dataset, const DataRules& rules, int64_t max_positions);

// The format's stop tokens that the first training rows teach.
std::vector<int32_t> learned_stop_ids(const Dataset& dataset);

}  // namespace shardfit
