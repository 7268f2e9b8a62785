#include "output/checkpoint_folders.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "output/manifest.h"
#include "output/output_folder.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHiddenPrefix = ".checkpoint-";
constexpr std::string_view kStagedSuffix = ".partial";
constexpr std::string_view kRemovedSuffix = ".removed";
constexpr std::string_view kProbePrefix = ".shardfit-probe-";
constexpr const char* kSetAsideFolder = "set-aside";

// Those that the next run might not write again. Predictions stay, as they may be its data.
constexpr const char* kRunFiles[] = {"trainer_state.json",     "train_results.json",    "eval_results.json",
                                     "all_results.json",       "report.html",           "training_loss.png",
                                     "training_eval_loss.png", "images/train_loss.png", "images/eval_loss.png"};

void remove_or_warn(const Path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) log_warning(fmt::format("{}: cannot be removed: {}.", path.string(), error.message()));
}

void remove_checkpoint(const Path& folder) {
  const Path hidden = folder.parent_path() / fmt::format(".{}{}", folder.filename().string(), kRemovedSuffix);
  std::error_code error;
  fs::rename(folder, hidden, error);
  if (error) return log_warning(fmt::format("{}: cannot be removed: {}.", folder.string(), error.message()));
  remove_or_warn(hidden);
}

void set_aside(const Path& folder) {
  const Path aside = folder.parent_path() / kSetAsideFolder;
  fs::create_directories(aside);
  Path target = aside / folder.filename();
  for (int copy = 2; fs::exists(fs::symlink_status(target)); ++copy) {
    target = aside / fmt::format("{}.{}", folder.filename().string(), copy);
  }
  fs::rename(folder, target);
  log_warning(fmt::format("{} is not part of this run's course, so it is now {}. Remove it if it is not needed.",
                          folder.filename().string(), target.string()));
}

}  // namespace

Path checkpoint_folder(const Path& dir, int64_t step) { return dir / fmt::format("checkpoint-{}", step); }

Path staging_folder(const Path& dir, int64_t step) {
  return dir / fmt::format("{}{}{}", kHiddenPrefix, step, kStagedSuffix);
}

Path probe_file(const Path& dir) { return dir / fmt::format("{}{}", kProbePrefix, std::random_device()()); }

bool is_own_checkpoint(const Path& folder) {
  std::error_code absent;
  return fs::is_directory(folder / kStateFolder, absent);
}

void commit_checkpoint(const Path& dir, int64_t step) {
  const Path staged = staging_folder(dir, step);
  const Path folder = checkpoint_folder(dir, step);
  try {
    sync_tree(staged);
    for (const Path& other : checkpoints_in(dir)) {
      if (step_of_checkpoint(other) >= step) set_aside(other);
    }
    if (fs::exists(fs::symlink_status(folder))) set_aside(folder);  // Something else by that name.
    fs::rename(staged, folder);
    sync_path(dir);
  } catch (const fs::filesystem_error& error) {
    throw RunError(fmt::format("{}: {}. Check the folder's free space and permissions.", error.path1().string(),
                               error.code().message()));
  }
}

void prune_checkpoints(const Path& dir, int64_t limit, int64_t newest, std::optional<int64_t> best) {
  if (limit <= 0) return;
  std::vector<Path> folders = checkpoints_in(dir);
  std::erase_if(folders, [newest](const Path& folder) {
    return step_of_checkpoint(folder) > newest || !is_own_checkpoint(folder);
  });
  std::set<int64_t> kept;
  for (const Path& folder : folders) {
    if (best && step_of_checkpoint(folder) == best) kept.insert(*best);
  }
  kept.insert(newest);
  for (const Path& folder : folders) {
    const int64_t step = step_of_checkpoint(folder).value_or(0);
    if (std::ssize(kept) < limit) kept.insert(step);
    if (!kept.contains(step)) remove_checkpoint(folder);
  }
}

Path result_folder(const OutputSettings& output) {
  if (!output.result_in_checkpoint) return output.dir;
  const Path dir = output.add_version ? version_folders_in(output.dir).at(0) : output.dir;  // If a rank has made it.
  const std::vector<Path> folders = checkpoints_in(dir);
  if (folders.empty()) throw RunError(dir.string() + ": the run's last checkpoint is no longer there.");
  const Path best = output.load_best_at_end ? read_manifest(folders.front()).state.standings.best_folder : "";
  return best.empty() ? folders.front() : best;
}

void remove_leftovers(const Path& dir) {
  std::error_code absent;
  for (const fs::directory_entry& entry : std::vector(fs::directory_iterator(dir, absent), {})) {
    const std::string name = entry.path().filename();
    const bool unfinished = name.ends_with(kStagedSuffix) || name.ends_with(kRemovedSuffix);
    if ((name.starts_with(kHiddenPrefix) && unfinished) || name.starts_with(kProbePrefix)) remove_or_warn(entry.path());
  }
}

void remove_earlier_run(const Path& dir) {
  const std::vector<Path> folders = checkpoints_in(dir);
  if (!folders.empty()) {
    log_note(fmt::format("overwrite_output_dir removes {} of an earlier run from {}.",
                         counted(std::ssize(folders), "checkpoint"), dir.string()));
  }
  for (const Path& folder : folders) remove_checkpoint(folder);
  std::error_code absent;
  for (const char* name : kRunFiles) fs::remove(dir / name, absent);
}

Bytes size_of_earlier_run(const Path& dir) {
  Bytes size;
  std::error_code error;
  for (const Path& folder : checkpoints_in(dir)) {
    if (fs::is_symlink(folder, error)) continue;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, error)) {
      if (fs::is_regular_file(entry.symlink_status(error))) size += Bytes{static_cast<int64_t>(entry.file_size(error))};
    }
  }
  return size;
}

}  // namespace shardfit
