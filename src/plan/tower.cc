#include "plan/tower.h"

#include <algorithm>

#include "plan/buffers.h"

namespace shardfit {
namespace {

constexpr int64_t kTowerChunkPatches = 2048;
constexpr int64_t kSmallestTowerTile = 1024;
// FlashAttention pads every row, so a pass takes no more of them than images of this many patches would make.
constexpr int64_t kPatchesOfSmallImage = 64;

}  // namespace

// A tower is a few times narrower than its decoder, so this much fits in the buffers that the two share.
SweepLimits tower_limits(const TowerSpec& spec, const SweepLimits& limits) {
  const int64_t pass = std::max(limits.largest_image, std::min(limits.patches, 2 * limits.pass_tokens));
  const int64_t tile = std::max(4 * limits.tile(), kSmallestTowerTile);
  // An image has the most windows if it is one token high.
  const int64_t row = spec.window > 0 ? spec.window * spec.patches_per_token() : kPatchesOfSmallImage;
  return {.tokens = limits.patches,
          .rows = ceil_div(pass, row),
          .pass_tokens = pass,
          .tile_tokens = tile < pass ? tile : 0,
          .largest_image = limits.largest_image};
}

RankPlacement tower_placement(const ModelLayout& layout, const RankPlacement& rank) {
  const int64_t own = backward_layers(layout.tower->stack);
  const auto share = [&](int64_t layers) { return own == 0 ? 0 : layers * own / backward_layers(layout); };
  const int64_t disk = share(rank.disk_inputs);
  return {.kept_layers = share(rank.kept_layers),
          .disk_inputs = disk,
          .host_inputs = share(rank.offloaded_inputs()) - disk};
}

int64_t tower_chunk_tokens(const TowerSpec& spec, const SweepLimits& limits) {
  return std::max<int64_t>(std::min(kTowerChunkPatches, limits.tile()) / spec.patches_per_token(), 1);
}

int64_t tower_scratch_slot(const TowerSpec& spec, const TowerLayout& layout, const SweepLimits& limits) {
  constexpr int64_t kAlignment = 128;
  const int64_t patch = std::max(spec.stack.hidden, ceil_div(spec.patch_inputs(), kTowerScratchSlots));
  const int64_t token = std::max({patch * spec.patches_per_token(), spec.output, 2 * layout.stack.largest_rank});
  return round_up(token * tower_chunk_tokens(spec, limits), kAlignment);
}

int64_t composed_rotary_rows(const ModelSpec& spec, const SweepLimits& limits) {
  if (spec.rotary_axes.empty()) return 0;
  if (spec.is_tower) return limits.tokens;
  return spec.reads_images ? limits.patches / spec.tower->patches_per_token() : 0;
}

}  // namespace shardfit
