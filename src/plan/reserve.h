// What libraries allocate on their own, outside the buffers that shardfit manages.
#pragma once

#include <vector>

#include "plan/buffers.h"

namespace shardfit {

// Appends the entries of Category::kReserve.
void list_reserves(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                   std::vector<Buffer>& buffers);

// Those count this with attention's. `longest_backward` is the longest row that goes backward.
Bytes delta_rule_temporaries(const BufferInputs& inputs, const SweepLimits& limits, int64_t longest_backward);

// What those allow for CUDA's context and the communicator of all ranks. If RankHardware::taken_at_start is more, the
// plan must be made again.
Bytes start_allowance(const Placement& placement);

// What the attention of a vision tower allocates; nothing without one.
Bytes tower_temporaries(const BufferInputs& inputs, Placement placement, bool trains);

}  // namespace shardfit
