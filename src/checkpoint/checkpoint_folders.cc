#include "checkpoint/checkpoint_folders.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/manifest.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/own_files.h"
#include "dataset/checksum.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHiddenPrefix = ".checkpoint-";
constexpr std::string_view kStagedSuffix = ".partial";
constexpr std::string_view kRemovedSuffix = ".removed";
constexpr std::string_view kProbePrefix = ".shardfit-probe-";

void warn_of_removal(const Path& path, std::string_view cause) {
  log_warning(fmt::format("{}: cannot be removed: {}", path.string(), cause));
}

Path name_for_removal(const Path& folder) {
  return folder.parent_path() / fmt::format(".{}{}", folder.filename().string(), kRemovedSuffix);
}

// A checkpoint without a record of its files has at least the manifest's list.
void remove_listed_files(const Path& folder) {
  try {
    for (const CheckedFile& file : read_manifest(folder).files) {
      const Path path = folder / file.name;
      if (!fs::is_regular_file(fs::symlink_status(path))) continue;
      if (checksum_of(File::open_for_reading(path)) == file.checksum) fs::remove(path);
    }
    fs::remove(folder / kManifestFile);
  } catch (const UserError&) {
    return;
  }
}

// `hidden` is a name_for_removal().
void finish_removal(const Path& hidden) {
  const Path dir = hidden.parent_path();
  try {
    if (OwnFiles own(hidden); own.names().empty()) {
      remove_listed_files(hidden);
    } else {
      own.remove(own.names());
    }
    const FileNames others = files_below(hidden);
    if (others.empty()) {
      fs::remove_all(hidden);
      return;
    }
    std::error_code not_empty;
    fs::remove(hidden / kStateFolder, not_empty);
    const std::string name = hidden.stem().string().substr(1);
    const Path aside = move_aside(dir, hidden.filename(), name);
    log_warning(fmt::format("{} is removed, but shardfit has no record of writing {} in it. See {}.", name,
                            first_few(others, 3), aside.string()));
  } catch (const std::runtime_error& error) {
    warn_of_removal(hidden, error.what());
  }
}

void remove_checkpoint(const Path& folder) {
  std::error_code error;
  fs::rename(folder, name_for_removal(folder), error);
  if (error) return warn_of_removal(folder, error.message() + ".");
  finish_removal(name_for_removal(folder));
}

void set_aside(const Path& folder) {
  const std::string name = folder.filename();
  const Path aside = move_aside(folder.parent_path(), name, name);
  log_warning(
      fmt::format("{} is not part of this run, so it is now {}. Remove it if it is not needed.", name, aside.string()));
}

// At every instant one of the two has the name, or, on a file system that cannot swap names, the old one lies aside.
void replace_checkpoint(const Path& folder, const Path& staged) {
  const Path dir = folder.parent_path();
  const Path hidden = name_for_removal(folder);
  fs::rename(staged, hidden);
  if (renameat2(AT_FDCWD, hidden.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) != 0) {
    const Path aside = move_aside(dir, folder.filename(), folder.filename());
    fs::rename(hidden, folder);
    fs::rename(aside, hidden);
    std::error_code not_empty;
    fs::remove(aside.parent_path(), not_empty);
  }
  sync_path(dir);
  finish_removal(hidden);
}

// A link is the user's, wherever it leads.
bool is_removable(const Path& folder) {
  std::error_code absent;
  return is_own_checkpoint(folder) && !fs::is_symlink(folder, absent);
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

std::optional<int64_t> run_of(const Path& checkpoint) {
  try {
    return read_manifest(checkpoint).provenance.run;
  } catch (const UserError&) {
    return std::nullopt;
  }
}

std::optional<int64_t> latest_run_in(const Path& dir) {
  std::optional<int64_t> latest;
  for (const Path& folder : checkpoints_in(dir)) latest = std::max(latest, run_of(folder));
  return latest;
}

int64_t new_run_in(const Path& dir) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::max<int64_t>(now / std::chrono::milliseconds(1), latest_run_in(dir).value_or(0) + 1);
}

std::vector<Path> checkpoints_of_run(const Path& dir, std::optional<int64_t> run) {
  std::vector<Path> folders = checkpoints_in(dir);
  std::erase_if(folders, [run](const Path& folder) {
    const std::optional<int64_t> found = run_of(folder);
    return !is_own_checkpoint(folder) || (found && found != run);
  });
  return folders;
}

EarlierCheckpoints EarlierCheckpoints::in(const Path& dir, std::optional<int64_t> continued_run, bool may_remove) {
  std::vector<Path> folders = checkpoints_in(dir);
  std::erase_if(folders, [continued_run](const Path& folder) {
    return !is_removable(folder) || (continued_run && run_of(folder).value_or(*continued_run) == continued_run);
  });
  return {std::move(folders), may_remove};
}

Bytes EarlierCheckpoints::removable_size() const {
  Bytes size;
  if (!may_remove) return size;
  for (const Path& folder : folders) {
    for (const std::string& name : files_below(folder)) {
      std::error_code error;
      const auto bytes = static_cast<int64_t>(fs::file_size(folder / name, error));
      if (!error) size += Bytes{bytes};
    }
  }
  return size;
}

void EarlierCheckpoints::clear() {
  for (const Path& folder : std::exchange(folders, {})) {
    if (is_taken(folder)) may_remove ? remove_checkpoint(folder) : set_aside(folder);
  }
}

void commit_checkpoint(const Path& dir, int64_t step, EarlierCheckpoints& earlier) {
  const Path staged = staging_folder(dir, step);
  const Path folder = checkpoint_folder(dir, step);
  try {
    sync_tree(staged);
    for (const Path& other : checkpoints_in(dir)) {
      if (step_of_checkpoint(other) > step && std::ranges::count(earlier.folders, other) == 0) set_aside(other);
    }
    if (std::erase(earlier.folders, folder) > 0 && earlier.may_remove && is_taken(folder)) {
      replace_checkpoint(folder, staged);
    } else {
      if (is_taken(folder)) set_aside(folder);
      fs::rename(staged, folder);
      sync_path(dir);
    }
  } catch (const fs::filesystem_error& error) {
    throw RunError(fmt::format("{}: {}. Check the folder's free space and permissions.", error.path1().string(),
                               error.code().message()));
  }
  earlier.clear();
}

std::vector<Path> prunable_checkpoints(const Path& dir, int64_t run, int64_t newest) {
  std::vector<Path> folders = checkpoints_of_run(dir, run);
  std::erase_if(folders,
                [newest](const Path& folder) { return step_of_checkpoint(folder) > newest || !is_removable(folder); });
  return folders;
}

void prune_checkpoints(const Path& dir, int64_t run, int64_t limit, int64_t newest, const std::set<int64_t>& spared) {
  if (limit <= 0) return;
  const std::vector<Path> folders = prunable_checkpoints(dir, run, newest);
  std::set<int64_t> kept;
  for (const Path& folder : folders) {
    const int64_t step = step_of_checkpoint(folder).value_or(0);
    if (step == newest || spared.contains(step)) kept.insert(step);
  }
  for (const Path& folder : folders) {
    const int64_t step = step_of_checkpoint(folder).value_or(0);
    if (std::ssize(kept) < limit) kept.insert(step);
    if (!kept.contains(step)) remove_checkpoint(folder);
  }
}

Path result_folder(const OutputSettings& output) {
  if (!output.result_in_checkpoint) return output.dir;
  const Path dir = output.add_version ? version_folders_in(output.dir).at(0) : output.dir;  // If a rank has made it.
  const std::vector<Path> folders = checkpoints_of_run(dir, latest_run_in(dir));
  if (folders.empty()) throw RunError(dir.string() + ": the run's last checkpoint is no longer there.");
  const Path best = output.load_best_at_end ? read_manifest(folders.front()).state.standings.best_folder : "";
  return best.empty() ? folders.front() : best;
}

void remove_leftovers(const Path& dir) {
  std::error_code error;
  for (const fs::directory_entry& entry : std::vector(fs::directory_iterator(dir, error), {})) {
    const std::string name = entry.path().filename();
    const bool hidden = name.starts_with(kHiddenPrefix);
    if (hidden && name.ends_with(kRemovedSuffix) && !entry.is_symlink(error)) {
      finish_removal(entry.path());
    } else if ((hidden && name.ends_with(kStagedSuffix)) || name.starts_with(kProbePrefix)) {
      fs::remove_all(entry.path(), error);
      if (error) warn_of_removal(entry.path(), error.message() + ".");
    }
  }
}

}  // namespace shardfit
