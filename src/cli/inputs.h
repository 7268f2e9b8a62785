// What the commands share in reading a job's inputs.
#pragma once

#include <string>
#include <vector>

#include "config/job.h"
#include "hub/locate.h"

namespace shardfit {

Path locate(const ModelSettings& model, ModelFiles files, bool show_progress = true);

// The model that an adapter was trained on. Empty if `folder` holds no adapter. Throws UserError if it names none.
std::string base_of_adapter(const Path& folder);

void log_remarks(const std::vector<std::string>& notes, const std::vector<std::string>& warnings);

// To stdout. Throws RunError if that fails, so that a script never takes half a result for a whole one.
void print_result(std::string_view text);

}  // namespace shardfit
