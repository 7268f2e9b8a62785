// The gates on the outputs of attention and of the delta rule, on the terms of ops/ops.h.
#pragma once

#include "ops/ops.h"

namespace shardfit::ops {

// y = x * sigmoid(gate). All are [T,N].
void sigmoid_gate(const Tensor& y, const Tensor& x, const Tensor& gate);

// In place: d_y becomes the gradient of x, and gate its own.
void sigmoid_gate_backward(const Tensor& d_y, const Tensor& gate, const Tensor& x);

// y = the RMS norm of each head of x[T,hd], times silu(gate). The norm's weight is [d]. gate may be a column slice.
void gated_norm(const Tensor& y, const Tensor& x, const Tensor& gate, const Norm& norm);

// In place: x and gate become their gradients, and d_y becomes y, which the next matrix's weight gradient needs.
// d_weight[d] is undefined where it is not wanted.
void gated_norm_backward(const Tensor& x, const Tensor& gate, const Tensor& d_weight, const Tensor& d_y,
                         const Norm& norm);

}  // namespace shardfit::ops
