// What the commands share in reading a job's inputs.
#pragma once

#include <string>
#include <vector>

#include "data/dataset.h"
#include "hub/locate.h"
#include "plan/plan.h"

namespace shardfit {

Path locate(const ModelSettings& model, ModelFiles files, bool show_progress = true);

Workload workload_of(const Dataset& dataset);

void log_remarks(const std::vector<std::string>& notes, const std::vector<std::string>& warnings);

// To stdout. Throws RunError if that fails, so that a script never takes half a result for a whole one.
void print_result(std::string_view text);

}  // namespace shardfit
