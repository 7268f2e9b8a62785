// Where Adam's moments of this rank's shards lie: in fp32, or with 8 bits (shard/formats.h).
#pragma once

#include <vector>

#include "shard/formats.h"
#include "zero/sharding.h"

namespace shardfit {

struct Moments {
  // Elements of a shard whose moments are of one kind.
  struct Piece {
    Range range;  // Within the group.
    bool narrow = false;
    int64_t start = 0;  // In `first` and `second`, or in `codes`.
  };

  explicit Moments(const RankContext& context);

  TieredArray first;                       // fp32
  TieredArray second;                      // fp32
  TieredArray codes;                       // int16: the two codes of an element.
  TieredArray scales;                      // fp32: one for each kElementsPerMomentScale of `codes`. Never on disk.
  std::vector<std::vector<Piece>> pieces;  // For each group, in order. They cover the shard.
};

}  // namespace shardfit
