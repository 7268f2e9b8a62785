// What libraries allocate on their own, outside the buffers that shardfit manages.
#pragma once

#include <vector>

#include "plan/buffers.h"

namespace shardfit {

// Appends the entries of Category::kReserve.
void list_reserves(const BufferInputs& inputs, const Placement& placement, std::vector<Buffer>& buffers);

}  // namespace shardfit
