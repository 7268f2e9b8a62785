// The time model. It ranks placements, and gives the step time that a plan shows as an estimate.
#pragma once

#include "plan/buffers.h"
#include "plan/demand.h"

namespace shardfit {

// A mean step, were every rank like this one and as busy as the busiest. Each node has a multiple of `node_ranks`
// consecutive ranks.
StepEstimate estimate_step(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                           const Demand& demand, const StepShape& shape, int node_ranks);

// The part of it that the update takes.
double update_seconds(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank);

// How many elements of each array a streamed update takes at a time.
int64_t streamed_chunk(DeviceKind kind, const RankPlacement& rank);

}  // namespace shardfit
