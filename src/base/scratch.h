// The memory that kernels take beyond their operands. ops/ keeps within it, and plan/ counts it.
#pragma once

#include <algorithm>

#include "base/dtype.h"

namespace shardfit {

// A portable op works on slices of at most this many elements (or one row), and holds at most kPortableTemporaries
// fp32 temporaries of that size at a time.
constexpr int64_t kPortableSliceElements = int64_t{8} << 20;
constexpr int64_t kPortableTemporaries = 8;

// Portable attention takes at most this many queries at a time, and only the keys that one of them sees.
constexpr int64_t kPortableAttentionTile = 256;

enum class AttentionKernel { kFlash, kEfficient, kPortable };

// `unusual`: with a score cap, a prefix or dropout.
constexpr AttentionKernel cuda_attention_kernel(DType compute, int64_t head_dim, int compute_capability,
                                                bool unusual = false) {
  if (unusual || head_dim % 8 != 0) return AttentionKernel::kPortable;
  if (compute == DType::kBFloat16 && compute_capability < 80) return AttentionKernel::kPortable;
  // FlashAttention's backward is missing for heads of 193 to 224 on some cards.
  const bool served = head_dim <= 192 || (head_dim > 224 && head_dim <= 256);
  const bool flash = compute != DType::kFloat32 && compute_capability >= 80 && served;
  return flash ? AttentionKernel::kFlash : AttentionKernel::kEfficient;
}

// ---- What attention allocates at its peak, which is in the backward

struct AttentionLoad {
  DType compute = DType::kFloat32;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t tokens = 0;       // Of one pass.
  int64_t rows = 0;         // Of one pass.
  int64_t longest_row = 0;  // Tokens.
  bool unusual = false;     // With a score cap, a prefix or dropout.
  int64_t window = 0;       // 0: none.

  friend bool operator==(const AttentionLoad&, const AttentionLoad&) = default;
};

// The fp32 elements that one CPU thread works in: blocks of queries, keys and scores, and the gradients of one head's
// k and v over a row.
constexpr int64_t cpu_attention_elements(int64_t head_dim, int64_t row_tokens) {
  return (1024 + 2 * row_tokens) * round_up(head_dim, 16) + 8192;
}

constexpr Bytes cpu_attention_temporaries(const AttentionLoad& load, int64_t threads) {
  return Bytes{4} * (threads * cpu_attention_elements(load.head_dim, load.longest_row));
}

// The figures for kFlash and kEfficient follow from those kernels' sources, and were not measured.
constexpr Bytes cuda_attention_temporaries(AttentionKernel kernel, const AttentionLoad& load) {
  const int64_t h = load.heads;
  const int64_t g = load.kv_heads;
  const int64_t d = load.head_dim;
  const Bytes element = size_of(load.compute);
  if (kernel == AttentionKernel::kFlash) {
    // The gradients; those of k and v for every query head; fp32 sums for q, with each row padded by 128 tokens.
    const int64_t padded_d = round_up(d, d > 128 ? 64 : 32);
    return element * (load.tokens * (h + 2 * g + (g < h ? 2 * h : 0)) * d) +
           Bytes{4} * ((load.tokens + 128 * load.rows) * h * (padded_d + 1));
  }
  if (kernel == AttentionKernel::kEfficient) {
    // For one row: the gradients; repeated k and v; an fp32 workspace for q, and for k and v if the head is large;
    // d_out * out with its two widened factors.
    const int64_t tokens = round_up(load.longest_row, 128);
    return element * (tokens * (g < h ? 5 : 3) * h * d) +
           Bytes{4} * (tokens * h * ((d > 128 ? 3 : 1) * round_up(d, 128) + 3 * d + 4));
  }
  // One row's k and v and their gradients in fp32, and the slices of a tile. A prefix is seen from beyond the window.
  const bool windowed = load.window > 0 && !load.unusual;
  const int64_t keys = windowed ? std::min(load.longest_row, load.window + kPortableAttentionTile) : load.longest_row;
  const int64_t per_query = h * std::max(keys, d);
  const int64_t queries = std::min(load.longest_row, kPortableAttentionTile);
  const int64_t slice = std::min(std::max(kPortableSliceElements, per_query), per_query * queries);
  const Bytes tiled = Bytes{4} * (4 * load.longest_row * g * d + kPortableTemporaries * slice);
  // Evaluation has no dropout, and so may take a fused kernel's forward.
  return load.unusual ? std::max(tiled, (element * d + Bytes{4}) * (load.tokens * h)) : tiled;
}

}  // namespace shardfit
