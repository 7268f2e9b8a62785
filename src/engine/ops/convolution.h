// A causal convolution of each channel within each row, and SiLU, on the terms of ops/ops.h.
// x[T,C] may be a column slice. weight is [C,taps], with the current token's tap last; see kConvolutionTaps.
#pragma once

#include "base/delta_shape.h"
#include "ops/ops.h"

namespace shardfit::ops {

// A single row needs no device_bounds. history[kConvolutionTaps - 1, C], if given, holds the tokens before the one row,
// and then becomes the last ones so far.
void convolve(const Tensor& y, const Tensor& x, const Tensor& weight, const PackedRows& rows,
              const Tensor& history = {});

// Overwrites x with its gradient, and spoils d_y. d_weight is undefined where it is not wanted.
void convolve_backward(const Tensor& x, const Tensor& d_weight, const Tensor& d_y, const Tensor& weight,
                       const PackedRows& rows);

}  // namespace shardfit::ops
