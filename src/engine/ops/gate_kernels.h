// The CPU's loops for ops/convolution.h and ops/gates.h, on the terms of ops/kernels.h. Each works on one token.
#pragma once

#include "base/delta_shape.h"
#include "ops/kernels.h"

namespace shardfit::ops::kernels {

// The n channels of the token that each tap meets.
using Window = std::array<const void*, kConvolutionTaps>;

struct HeadNorm {
  const void* weight;
  int64_t heads;
  int64_t head_dim;
  float epsilon;
};

struct GateKernels {
  // y = the sum of each row of `taps` times its token, through SiLU if `activate`.
  void (*convolve)(void* y, const Window& window, Rows<const float> taps, int64_t n, bool activate);
  // d_y goes back through SiLU. d_taps, which lies as the taps do and may be null, += their gradient.
  void (*convolve_slopes)(void* d_y, float* d_taps, const Window& window, Rows<const float> taps, int64_t n);
  void (*sigmoid_gate)(void* y, const void* x, const void* gate, int64_t n);
  void (*sigmoid_gate_backward)(void* d_y, void* gate, const void* x, int64_t n);
  void (*gated_norm)(void* y, const void* x, const void* gate, const HeadNorm& norm);
  void (*gated_norm_backward)(void* x, void* gate, float* d_weight, void* d_y, const HeadNorm& norm);
};

GateKernels gate_kernels(DType type);

}  // namespace shardfit::ops::kernels
