// A plan is made before the ranks start, from the memory that was free then and from allowances for CUDA's context and
// NCCL. Once those are up, the ranks see what is really left.
#pragma once

#include "launch/engine.h"

namespace shardfit {

// `card` with that much memory free before the rank has taken any. It gains no budget by it.
RankHardware with_free_memory(RankHardware card, Bytes free);

// A collective, through `share`, that gives all ranks the same plan: `plan` if it still holds, and otherwise a new one,
// which rank 0 announces and records. `own` is this rank's card, with its taken_at_start. Throws DoesNotFit.
Plan confirm_plan(Plan plan, const PreparedJob& prepared, const RankHardware& own, int rank, const ShareText& share);

}  // namespace shardfit
