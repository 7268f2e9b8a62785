// The CPU's SIMD loops for ops/experts.h and ops/sinks.h, on the terms of ops/kernels.h.
#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "ops/fused_experts_arguments.h"

namespace shardfit::ops::kernels {

struct ExpertKernels {
  void (*activate)(void* y, const void* x, float weight, const fused::GateShape& shape);
  float (*activate_backward)(void* x, void* d_y, float weight, const fused::GateShape& shape);  // Returns d_weight.
  // y += these rows of sorted[.,n]
  void (*combine)(void* y, const void* sorted, std::span<const int32_t> rows, int64_t n);
  void (*scale)(void* x, int64_t n, float factor);
  float (*dot)(const void* a, const void* b, int64_t n);
};

ExpertKernels expert_kernels(DType type);

}  // namespace shardfit::ops::kernels
