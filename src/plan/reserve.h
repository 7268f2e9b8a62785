// What libraries allocate on their own, outside the buffers that shardfit manages.
#pragma once

#include <vector>

#include "plan/buffers.h"

namespace shardfit {

// Appends the entries of Category::kReserve.
void list_reserves(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                   std::vector<Buffer>& buffers);

// What those allow for CUDA's context and the communicator of all ranks. If RankHardware::taken_at_start is more, the
// plan must be made again.
Bytes start_allowance(const Placement& placement);

}  // namespace shardfit
