// Attention over rows that share their start (PackedRows::shared), as the two answers to one prompt do.
//
// The rows are unfolded into temporaries, so every kernel serves, with its window, cap and dropout. Attention alone
// then does the shared tokens twice; the matrix products around it do them once.
#pragma once

#include "ops/form.h"

namespace shardfit::ops {

void forked_attention(const Form& form, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                      const PackedRows& rows, const AttentionShape& shape);

void forked_attention_backward(const Form& form, const Tensor& qkv, const Tensor& d_out, const Tensor& out,
                               const Tensor& log_sums, const PackedRows& rows, const AttentionShape& shape);

}  // namespace shardfit::ops
