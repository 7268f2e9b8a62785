// Protects what a user already has in the output folder.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/own_files.h"
#include "launch/engine.h"

namespace shardfit {

constexpr const char* kRunInfoFile = "run_info.json";  // Written as a run begins. Its "settings" are job_settings().

// Throws UserError if the folder is the input model's, holds an earlier result that may not be overwritten, or cannot
// be written to. Changes nothing. The keys are what the user calls the folder, and the leave to overwrite it.
void check_output_folder(const OutputSettings& output, const Path& model_folder, std::string_view key = "output_dir",
                         std::string_view overwrite_key = "overwrite_output_dir");

// The first of those checks alone, for a further folder that the run starts from.
void check_input_is_safe(const OutputSettings& output, const Path& input, std::string_view key = "output_dir");

// For a job whose side files are made, and which writes `logs` and, unless that is a checkpoint, its result into the
// folder. Throws UserError if a file that is not shardfit's is in the way, and either the job reads it or there is no
// leave to move it aside. Changes nothing.
void check_way_is_clear(const PreparedJob& prepared, const FileNames& logs, bool may_move,
                        std::string_view key = "output_dir", std::string_view overwrite_key = "overwrite_output_dir");

// Whether a model or an adapter is saved in the folder itself.
bool holds_result(const Path& folder);

// 12 for a path that ends in "checkpoint-12".
std::optional<int64_t> step_of_checkpoint(const Path& folder);

// The folders of such a name in which this trainer or another has saved something, the latest first.
std::vector<Path> checkpoints_in(const Path& dir);

// ms-swift's folders for its runs, the latest first.
std::vector<Path> version_folders_in(const Path& dir);

// These return once a file, a folder's list of names, or a folder with all that it holds is on disk. Throw RunError.
void sync_path(const Path& path);
void sync_tree(const Path& folder);

// Makes ms-swift's folder for a new run, v<k>-<time>, inside `dir`. Throws RunError.
Path make_version_folder(const Path& dir);

// Throws UserError if `file` is `input` or a folder, or cannot be made. Changes nothing.
void check_output_file(const Path& file, const Path& input);

// The files that a trainer saves a model's weights in.
std::vector<Path> weight_files_in(const Path& folder);

}  // namespace shardfit
