// The host memory that the embedding losses and metrics take beyond their arguments. model/ keeps within it, and plan/
// counts it.
#pragma once

#include <algorithm>

#include "base/units.h"

namespace shardfit {

// Similarities are worked out in fp64, for a tile of this many anchors and this many candidates at a time.
constexpr int64_t kSimilarityBlock = 128;

// `texts` is counted over a batch or an evaluation set, repeats included. One tile, its two blocks of vectors and their
// gradients, a few scalars for each row of a block, and a few for each text.
constexpr Bytes embedding_loss_temporaries(int64_t texts, int64_t width) {
  const int64_t block = std::min(texts, kSimilarityBlock);
  return Bytes{8} * (block * (block + 4 * width + 8) + 3 * texts) + Bytes{4096};
}

}  // namespace shardfit
