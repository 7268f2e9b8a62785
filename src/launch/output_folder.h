// Protects what a user already has in the output folder.
#pragma once

#include <vector>

#include "config/job.h"

namespace shardfit {

// Throws UserError if the folder is the input model's, holds an earlier result that may not be overwritten, or cannot
// be written to. Changes nothing.
void check_output_folder(const OutputSettings& output, const Path& model_folder);

// The files that a trainer saves a model's weights in.
std::vector<Path> weight_files_in(const Path& folder);

}  // namespace shardfit
