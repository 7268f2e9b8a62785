// Attention sinks, on the terms of ops/ops.h: a learned logit for each head, which joins the softmax but has no value.
//
// That only scales a head's output, so any attention kernel serves. attention_backward() is right as it is, given the
// `out` and `log_sums` that add_sinks() leaves.
#pragma once

#include "ops/ops.h"

namespace shardfit::ops {

// In place on the results of attention(): out[T,hd] and log_sums[h,T]. sinks is [h].
void add_sinks(const Tensor& out, const Tensor& log_sums, const Tensor& sinks);

// d_sinks[h] += their gradient.
void sinks_backward(const Tensor& d_sinks, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                    const Tensor& sinks);

}  // namespace shardfit::ops
