// The time model. It ranks placements, and gives the step time that a plan shows as an estimate.
#pragma once

#include "plan/buffers.h"
#include "plan/demand.h"

namespace shardfit {

// The seconds of a mean step, were every rank like this one and as busy as the busiest.
double step_seconds(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                    const Demand& demand, const StepShape& shape, bool several_nodes);

}  // namespace shardfit
