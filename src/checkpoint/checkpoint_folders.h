// The checkpoints of an output folder. A folder named checkpoint-<step> is whole at every instant, whenever a process
// is killed or a machine loses power: it gets that name last, and loses it first. For rank 0, which holds the lock.
//
// To remove a checkpoint is to remove the files that shardfit wrote. Any others in it move to set-aside/.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "config/job.h"

namespace shardfit {

Path checkpoint_folder(const Path& dir, int64_t step);
Path staging_folder(const Path& dir, int64_t step);  // Hidden.
Path probe_file(const Path& dir);  // A new hidden name, by which ranks tell that they see the same folder.

// Whether shardfit wrote it, whole or not.
bool is_own_checkpoint(const Path& folder);

// A run is a start at step 0, or a resume into another folder, with all that goes on from it in place. Its number is
// the time at which it began, so the higher is the later. Empty if the manifest cannot be read.
std::optional<int64_t> run_of(const Path& checkpoint);
std::optional<int64_t> latest_run_in(const Path& dir);
int64_t new_run_in(const Path& dir);

// shardfit's checkpoints that are that run's or may be, the latest first.
std::vector<Path> checkpoints_of_run(const Path& dir, std::optional<int64_t> run);

// The checkpoints that shardfit's other runs have left. They stay until this run has saved something in their place.
struct EarlierCheckpoints {
  std::vector<Path> folders;
  bool may_remove = false;  // Otherwise they are set aside.

  static EarlierCheckpoints in(const Path& dir, std::optional<int64_t> continued_run, bool may_remove);
  Bytes removable_size() const;
  void clear();  // Throws RunError.
};

// Flushes the staged folder, gives it its name, and then clears `earlier`. Any other checkpoint of this step or a later
// one belongs to a course that the run has left, so it is set aside, with a warning. Throws RunError.
void commit_checkpoint(const Path& dir, int64_t step, EarlierCheckpoints& earlier);

// The run's checkpoints up to step `newest` that pruning may remove, the latest first.
std::vector<Path> prunable_checkpoints(const Path& dir, int64_t run, int64_t newest);

// Of those, keeps `newest`, the `spared`, and as many of the latest as make `limit`.
void prune_checkpoints(const Path& dir, int64_t run, int64_t limit, int64_t newest, const std::set<int64_t>& spared);

// Where a run that has just finished has its model: the output folder, or in ms-swift's layout a checkpoint.
Path result_folder(const OutputSettings& output);

// What a killed run left half written or half removed.
void remove_leftovers(const Path& dir);

}  // namespace shardfit
