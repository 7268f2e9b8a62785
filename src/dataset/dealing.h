// Deals a step's rows to ranks by cost, and packs each rank's share into sweeps and passes.
// All of it is deterministic: every rank works out the same answer on its own.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/units.h"
#include "shard/sweep_limits.h"

namespace shardfit {

struct RowSize {
  int32_t tokens = 0;
  int32_t targets = 0;        // Positions that are scored.
  int32_t patches = 0;        // Of all its images.
  int32_t largest_image = 0;  // Patches.
};

// The arithmetic that training on one row takes, in FLOP.
struct RowCost {
  double per_token = 1;
  double per_target = 0;
  double per_token_pair = 0;
  double per_windowed_pair = 0;  // The part of per_token_pair that is spent in layers which see only `window` keys.
  int64_t window = 0;
  double per_patch = 0;  // In the vision tower.
  double per_patch_pair = 0;

  double attention(RowSize row) const {
    const auto beyond = static_cast<double>(std::max<int64_t>(row.tokens - window, 0));
    return per_token_pair * row.tokens * row.tokens - per_windowed_pair * beyond * beyond;
  }
  double image_attention(RowSize row) const { return per_patch_pair * row.patches * row.largest_image; }  // At most.
  double of(RowSize row) const {
    return per_token * row.tokens + attention(row) + per_target * row.targets + per_patch * row.patches +
           image_attention(row);
  }
};

using RowList = std::vector<int64_t>;    // Indices into `sizes`.
using SweepRows = std::vector<RowList>;  // The passes of one sweep; none of them is empty.

// For each rank, its share of `rows`. A share may be empty. O(n log n) in the number of rows.
std::vector<RowList> deal_rows(std::span<const RowSize> sizes, const RowList& rows, int ranks, const RowCost& cost);

// For each rank, its sweeps. All ranks get the same number: what the fullest needs. Since ranks wait for each other at
// every layer, each spreads its rows evenly over that many. There is at least one; a sweep may have no pass.
std::vector<std::vector<SweepRows>> pack_sweeps(std::span<const RowSize> sizes, const std::vector<RowList>& shares,
                                                const SweepLimits& limits, const RowCost& cost);

}  // namespace shardfit
