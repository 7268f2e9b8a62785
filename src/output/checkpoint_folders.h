// The checkpoints of an output folder. A folder named checkpoint-<step> is whole at every instant, whenever a process
// is killed or a machine loses power: it gets that name last, and loses it first. For rank 0, which holds the lock.
#pragma once

#include <optional>

#include "config/job.h"

namespace shardfit {

Path checkpoint_folder(const Path& dir, int64_t step);
Path staging_folder(const Path& dir, int64_t step);  // Hidden.
Path probe_file(const Path& dir);  // A new hidden name, by which ranks tell that they see the same folder.

// Whether shardfit wrote it, whole or not.
bool is_own_checkpoint(const Path& folder);

// Flushes the staged folder and gives it its name. A checkpoint of this step or a later one belongs to a course that
// the run has left, and would be resumed in its place, so it is moved to set-aside/, with a warning. Throws RunError.
void commit_checkpoint(const Path& dir, int64_t step);

// Of shardfit's checkpoints up to step `newest`, keeps that one, the best, and as many of the latest as make `limit`.
void prune_checkpoints(const Path& dir, int64_t limit, int64_t newest, std::optional<int64_t> best);

// Where a run that has just finished has its model: the output folder, or in ms-swift's layout a checkpoint.
Path result_folder(const OutputSettings& output);

// What a killed run left half written or half removed.
void remove_leftovers(const Path& dir);

// An earlier run's checkpoints, logs and results, and the room that they take. Its model stays until the new one is on
// disk. Nothing else in the folder is touched.
void remove_earlier_run(const Path& dir);
Bytes size_of_earlier_run(const Path& dir);

}  // namespace shardfit
