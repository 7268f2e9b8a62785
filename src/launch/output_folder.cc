#include "launch/output_folder.h"

#include <fmt/core.h>
#include <unistd.h>

#include "base/error.h"
#include "hub/safetensors.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

template <class Wanted>
std::vector<Path> entries_of(const Path& folder, const Wanted& wanted) {
  std::vector<Path> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    if (wanted(entry.path().filename().string())) found.push_back(entry.path());
  }
  return found;
}

bool holds_weights(const std::string& name) {
  return name == kWeightsFile || name == kShardIndexFile ||
         (name.starts_with("model-0") && name.ends_with(".safetensors"));
}

bool is_a_result(const std::string& name) {
  return holds_weights(name) || name.starts_with("checkpoint-") || name.starts_with("pytorch_model") ||
         name.starts_with("adapter_model");
}

}  // namespace

std::vector<Path> weight_files_in(const Path& folder) { return entries_of(folder, holds_weights); }

void check_output_folder(const OutputSettings& output, const Path& model_folder) {
  const std::string name = output.dir.string();
  std::error_code absent;
  if (fs::equivalent(output.dir, model_folder, absent)) {
    throw UserError(fmt::format("{}: output_dir is the input model's own folder. Choose another.", name));
  }
  if (model_folder.lexically_normal().string().find("checkpoint-") != std::string::npos &&
      fs::equivalent(output.dir, fs::canonical(model_folder).parent_path(), absent)) {
    throw UserError(fmt::format(
        "{}: output_dir holds the input model as a checkpoint, which this run could replace. Choose another.", name));
  }

  Path existing = fs::absolute(output.dir);
  while (!fs::exists(existing, absent) && existing.has_relative_path()) existing = existing.parent_path();
  if (!fs::is_directory(existing, absent)) {
    throw UserError(
        fmt::format("{}: output_dir cannot be made, because {} is a file. Choose another.", name, existing.string()));
  }
  if (access(existing.c_str(), W_OK | X_OK) != 0) {
    throw UserError(fmt::format("{}: output_dir cannot be written: {}. Choose another.", name, system_error_text()));
  }

  if (const auto results = entries_of(output.dir, is_a_result); !results.empty() && !output.overwrite) {
    throw UserError(fmt::format(
        "{}: output_dir already holds a result ({}). Choose another folder, or set overwrite_output_dir: true.", name,
        results.front().filename().string()));
  }
}

}  // namespace shardfit
