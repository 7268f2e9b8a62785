// The memory that kernels take beyond their operands. ops/ keeps within it, and plan/ counts it.
#pragma once

#include "base/dtype.h"

namespace shardfit {

// The fp32 panels into which a CPU widens the operands of a 16-bit product.
constexpr int64_t kWidenElements = int64_t{3} << 20;

// A portable op works on slices of at most this many elements (or one row), and holds at most kPortableTemporaries
// fp32 temporaries of that size at a time.
constexpr int64_t kPortableSliceElements = int64_t{8} << 20;
constexpr int64_t kPortableTemporaries = 8;

enum class AttentionKernel { kFlash, kEfficient, kPortable };

constexpr AttentionKernel cuda_attention_kernel(DType compute, int64_t head_dim, int compute_capability) {
  if (head_dim % 8 != 0 || (compute == DType::kBFloat16 && compute_capability < 80)) return AttentionKernel::kPortable;
  // FlashAttention's backward is not dependable above 192 on every card.
  const bool flash = compute != DType::kFloat32 && compute_capability >= 80 && head_dim <= 192;
  return flash ? AttentionKernel::kFlash : AttentionKernel::kEfficient;
}

}  // namespace shardfit
