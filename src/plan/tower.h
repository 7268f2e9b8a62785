// The vision tower's share of a plan. It has no choices of its own: its passes follow from the sweep's limits, and it
// keeps and offloads the same share of its activations as the decoder does.
#pragma once

#include <vector>

#include "arch/tower.h"
#include "plan/layout.h"
#include "shard/placement.h"

namespace shardfit {

struct TowerLayout {
  ModelLayout stack;  // Its layers, their buffers and their cost. The groups are in the whole model's sets.
  LayerLayout stem;
  std::vector<LayerLayout> mergers;
  int64_t patches_per_token = 1;

  bool passes_gradient_to(int64_t layer) const { return layer >= stack.first_backward_layer; }
  bool has_backward(const TowerSpec& spec, std::size_t merger) const {
    return mergers[merger].is_trained() || passes_gradient_to(spec.mergers[merger].source);
  }
};

// The stem and the mergers work in this many equal parts of "tower_scratch".
constexpr int64_t kTowerScratchSlots = 7;
// For each patch its place, row and column, its dropout key, and four rows of the position table with their weights.
// No more than six others: its token's place and key, and the bounds of windows and images.
constexpr int64_t kIndicesPerPatch = 12 + 6;
// For each of an image's tokens: its place, and its three positions.
constexpr int64_t kIndicesPerImageToken = 4;

// As a decoder's, in patches. A row is what attends to itself: an image, or a window.
SweepLimits tower_limits(const TowerSpec& spec, const SweepLimits& limits);

// Only what is kept and offloaded of the activations.
RankPlacement tower_placement(const ModelLayout& layout, const RankPlacement& rank);

// The stem and the mergers take this many tokens' patches at a time. These two take the tower's limits.
int64_t tower_chunk_tokens(const TowerSpec& spec, const SweepLimits& limits);
int64_t tower_scratch_slot(const TowerSpec& spec, const TowerLayout& layout, const SweepLimits& limits);  // Elements.

// The rows of a rotary table that follow those for plain positions: one for each token, or patch, that has several.
int64_t composed_rotary_rows(const ModelSpec& spec, const SweepLimits& limits);

}  // namespace shardfit
