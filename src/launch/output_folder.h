// Protects what a user already has in the output folder.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/job.h"

namespace shardfit {

// Throws UserError if the folder is the input model's, holds an earlier result that may not be overwritten, or cannot
// be written to. Changes nothing. The keys are what the user calls the folder, and the leave to overwrite it.
void check_output_folder(const OutputSettings& output, const Path& model_folder, std::string_view key = "output_dir",
                         std::string_view overwrite_key = "overwrite_output_dir");

// The first of those checks alone, for a further folder that the run starts from.
void check_input_is_safe(const OutputSettings& output, const Path& input, std::string_view key = "output_dir");

// A warning, if the run's folder holds checkpoints already.
std::optional<std::string> earlier_checkpoints(const Path& dir);

// Makes ms-swift's folder for a new run, v<k>-<time>, inside `dir`. Throws RunError.
Path make_version_folder(const Path& dir);

// Throws UserError if `file` is `input` or a folder, or cannot be made. Changes nothing.
void check_output_file(const Path& file, const Path& input);

// The files that a trainer saves a model's weights in.
std::vector<Path> weight_files_in(const Path& folder);

}  // namespace shardfit
