// What the commands share in reading a job's inputs.
#pragma once

#include <string>
#include <vector>

#include "config/job.h"
#include "run/locate.h"

namespace shardfit {

Path locate(const ModelSettings& model, ModelFiles files, bool show_progress = true);

// `model`, with the name that an adapter was trained on, and with its revision unless `model` has another than the
// default. Unchanged if `folder` holds no adapter. Throws UserError if the adapter names no model.
ModelSettings base_of_adapter(const Path& folder, ModelSettings model = {});

// A run that is not done, or that has ms-swift's layout, has its model only in checkpoints: this gives the latest, with
// a note. Other words stay as they are.
std::string model_in_run(const std::string& word);

void log_remarks(const std::vector<std::string>& notes, const std::vector<std::string>& warnings);

// To stdout. Throws RunError if that fails, so that a script never takes half a result for a whole one.
void print_result(std::string_view text);

}  // namespace shardfit
