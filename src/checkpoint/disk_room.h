// Whether what a run has still to write fits its disk.
#pragma once

#include "launch/engine.h"

namespace shardfit {

// Only what is certain counts, so a run that could end is never refused.
struct DiskDemand {
  Bytes checkpoint;
  Bytes result;       // 0 if the last checkpoint is the result.
  int64_t saves = 0;  // Checkpoints still to be written.
  int64_t limit = 0;  // save_total_limit.
  int64_t held = 0;   // Checkpoints that are there, and that pruning will remove.
  Bytes earlier_run;  // Freed by the first save.

  Bytes peak() const;  // The most that is needed at one time, beyond what is in use now.
};

// The weights in the job's compute type, and the files beside them.
Bytes result_size(const PreparedJob& prepared);
// What every checkpoint and result has beside the planned tensors: those files, and tensors that the job does not use.
Bytes carried_size(const PreparedJob& prepared);

// Throws DoesNotFit if the disk of `dir` has less free than `needed`, which `subject` take.
void check_room(const Path& dir, Bytes needed, std::string_view subject, std::string_view remedy);

}  // namespace shardfit
