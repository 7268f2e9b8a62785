// The sizes of a gated DeltaNet, and the memory that its kernels take beyond their operands.
#pragma once

#include <algorithm>

#include "base/dtype.h"

namespace shardfit {

constexpr int64_t kDeltaChunk = 64;      // Tokens. Each row starts a new chunk.
constexpr int64_t kConvolutionTaps = 4;  // At most.

struct DeltaShape {
  int64_t key_heads = 0;  // Of queries too.
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  constexpr int64_t sharers() const { return value_heads / key_heads; }  // The value heads that read one key head.
  constexpr int64_t keys_width() const { return key_heads * key_dim; }
  constexpr int64_t values_width() const { return value_heads * value_dim; }
  constexpr int64_t channels() const { return 2 * keys_width() + values_width(); }  // q, k and v
  constexpr int64_t state_elements() const { return key_dim * value_dim; }          // Of one value head.
};

// ---- On a CPU, where a thread takes one key head of one row at a time

// From row to row of a tile. The spare vector keeps the rows of a column from meeting in a few sets of the cache.
constexpr int64_t delta_tile_stride(int64_t width) { return round_up(width, 16) + 16; }

// The fp32 elements of one thread's tiles, with a state for each value head.
constexpr int64_t cpu_delta_tiles(const DeltaShape& shape) {
  const int64_t side = std::max({shape.key_dim, shape.value_dim, kDeltaChunk});
  return (19 * kDeltaChunk + (2 + shape.sharers()) * side) * delta_tile_stride(side);
}

// And of what its backward recomputes: each chunk's state, and what each token writes to that.
constexpr int64_t cpu_delta_history(const DeltaShape& shape, int64_t row_tokens) {
  return ceil_div(row_tokens, kDeltaChunk) * shape.sharers() * (shape.key_dim + kDeltaChunk) *
         delta_tile_stride(shape.value_dim);
}

constexpr Bytes cpu_delta_temporaries(const DeltaShape& shape, int64_t rows, int64_t longest_row, int64_t threads) {
  const int64_t of_thread = cpu_delta_tiles(shape) + cpu_delta_history(shape, longest_row);
  return Bytes{4} * (std::min(threads, rows * shape.key_heads) * of_thread + 2 * rows * shape.value_heads);
}

// ---- On a GPU, which takes all rows of a pass at once

constexpr int64_t kDeltaFactorKinds = 11;      // Numbers for each token and value head.
constexpr int64_t kDeltaGradientBlocks = 512;  // Enough for any card.

// The fp32 elements of one key head in the backward: for each of its value heads, those factors, three triangles and
// two vectors for each token, and a state and its gradient for each chunk.
constexpr int64_t cuda_delta_elements(const DeltaShape& shape, int64_t tokens) {
  return shape.sharers() * (tokens * (kDeltaFactorKinds + 3 * kDeltaChunk + 2 * shape.value_dim) +
                            2 * (tokens / kDeltaChunk) * shape.state_elements());
}

// A long pass takes the key heads in turns, so that its temporaries stop growing at 1 GiB, or at those of one head.
constexpr int64_t delta_key_heads_at_once(const DeltaShape& shape, int64_t tokens) {
  constexpr int64_t kMostElements = int64_t{1} << 28;
  return std::clamp<int64_t>(kMostElements / std::max<int64_t>(cuda_delta_elements(shape, tokens), 1), 1,
                             shape.key_heads);
}

constexpr int64_t cuda_delta_block_elements(const DeltaShape& shape) {
  return 2 * kDeltaChunk * (kDeltaChunk + shape.key_dim);
}

// It bounds every shorter pass too.
constexpr Bytes cuda_delta_temporaries(const DeltaShape& shape, int64_t tokens) {
  const int64_t heads = std::min(delta_key_heads_at_once(shape, tokens) + 1, shape.key_heads);
  return Bytes{4} * (heads * cuda_delta_elements(shape, tokens) + 2 * tokens * shape.value_heads +
                     kDeltaGradientBlocks * cuda_delta_block_elements(shape));
}

}  // namespace shardfit
