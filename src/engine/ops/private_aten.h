// The only calls of ATen's private operators, whose conventions may change with any release of torch.
// All attention here takes only the shape's scale, window and both_ways, and allocates its results.
#pragma once

#include "ops/ops.h"

namespace shardfit::ops::private_aten {

// Queries [T,h,d], keys and values [T,g,d], or their gradients. Only the last stride must be 1.
struct Heads {
  Tensor q;
  Tensor k;
  Tensor v;
};

struct Attended {
  Tensor out;       // [T,h,d]
  Tensor log_sums;  // [h,T], fp32
};

// CUDA from sm80, all rows of a pack, 16 bits.
Attended flash_attention(const Heads& in, const PackedRows& rows, const AttentionShape& shape);
Heads flash_attention_backward(const Heads& in, const Attended& forward, const Tensor& d_out, const PackedRows& rows,
                               const AttentionShape& shape);

// CUDA, one row, g = h.
Attended efficient_attention(const Heads& in, const AttentionShape& shape);
Heads efficient_attention_backward(const Heads& in, const Attended& forward, const Tensor& d_out,
                                   const AttentionShape& shape);

// All fp32. The gradient is taken as it is: step.gradient_scale is not applied.
void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step);

}  // namespace shardfit::ops::private_aten
