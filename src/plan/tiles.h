// Long rows. A pass holds whole rows, so where one row is longer than a pass should be, all that treats each token
// alone works through it in tiles.
#pragma once

#include <vector>

#include "plan/demand.h"

namespace shardfit {

// Tokens. Longer passes, or tiles, multiply no faster.
int64_t longest_useful_pass(DeviceKind kind);

// `shape` is one that counts no tiles yet. It is returned as it is for a `tile` of 0, or of a whole pass.
StepShape in_tiles(const Demand& demand, StepShape shape, int64_t tile);

// `shapes`, and then again in tiles of each size those whose pass is the longest row. The last is still the leanest.
std::vector<StepShape> with_tiles(const Demand& demand, std::vector<StepShape> shapes, DeviceKind kind);

// One row at a time, in the smallest tiles: no other limits take less memory.
SweepLimits leanest_limits(const Demand& demand, DeviceKind kind);

}  // namespace shardfit
