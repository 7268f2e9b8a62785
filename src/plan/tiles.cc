#include "plan/tiles.h"

#include <algorithm>

namespace shardfit {
namespace {

// Every tile reads the weights and adds to their gradients. Smaller ones would save little, and spend their time so.
int64_t smallest_tile(DeviceKind kind) { return kind == DeviceKind::kCpu ? 1024 : 4096; }

}  // namespace

int64_t longest_useful_pass(DeviceKind kind) { return kind == DeviceKind::kCpu ? 2048 : 16384; }

StepShape in_tiles(const Demand& demand, StepShape shape, int64_t tile) {
  if (tile == 0 || tile >= shape.limits.pass_tokens) return shape;
  shape.limits.tile_tokens = tile;
  const auto tiles_of_pass = ceil_div(static_cast<int64_t>(demand.tokens / shape.passes), tile);
  shape.passes *= static_cast<double>(std::max<int64_t>(tiles_of_pass, 1));
  return shape;
}

std::vector<StepShape> with_tiles(const Demand& demand, std::vector<StepShape> shapes, DeviceKind kind) {
  const std::size_t whole = shapes.size();
  for (int64_t tile = longest_useful_pass(kind); tile >= smallest_tile(kind); tile /= 2) {
    for (std::size_t i = 0; i < whole && tile < demand.longest_row; ++i) {
      if (shapes[i].limits.pass_tokens == demand.longest_row) shapes.push_back(in_tiles(demand, shapes[i], tile));
    }
  }
  return shapes;
}

SweepLimits leanest_limits(const Demand& demand, DeviceKind kind) {
  return in_tiles(demand, {smallest_limits(demand)}, smallest_tile(kind)).limits;
}

}  // namespace shardfit
