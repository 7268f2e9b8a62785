// The CPU's SIMD loops, on raw pointers. Each works on one row or one run of n elements, on the calling thread.
// A void* points at elements of the type that the table was asked for. Nothing needs alignment or padding.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace shardfit::ops::kernels {

struct RowKernels {
  void (*rms_norm)(void* y, const void* x, const void* weight, int64_t n, float epsilon);
  // Adds to d_x, and returns 1 / rms(x).
  float (*rms_norm_backward)(void* d_x, const void* d_y, const void* x, const void* weight, int64_t n, float epsilon);
  // to += a * b * scale
  void (*add_product)(float* to, const void* a, const void* b, float scale, int64_t n);
  // `angles` is the position's row of the table; `direction` is 1 or -1.
  void (*rotary)(void* x, int64_t heads, int64_t head_dim, const float* angles, float direction);
  void (*swiglu)(void* y, const void* gate_up, int64_t n);
  void (*swiglu_backward)(void* gate_up, void* d_y, int64_t n);
  // log(exp(log_sum) + sum(exp(logits)))
  float (*fold_log_sum)(float log_sum, const void* logits, int64_t n);
  // `label` counts from the first of these logits, and may lie outside them.
  void (*cross_entropy_backward)(void* logits, int64_t n, float log_sum, int64_t label, float scale);
};

// An AdamStep, in the form that the loop multiplies by.
struct AdamFactors {
  float gradient_scale;
  float decay;  // 1 - learning rate * weight decay
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float second_correction;  // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float step_size;  // learning rate / (1 - beta1^step)
};

struct FlatKernels {
  double (*sum_squares)(const void* x, int64_t n);
  void (*adamw)(float* weights, float* first_moment, float* second_moment, const void* gradient, int64_t n,
                const AdamFactors& factors);
  // bf16 += from, rounded with the noise of `counter` onwards (ops/rounding_noise.h).
  void (*add_stochastically)(void* bf16, const void* from, int64_t n, std::uint32_t counter);
};

struct PairKernels {
  void (*convert)(void* to, const void* from, int64_t n);
  void (*add)(void* to, const void* from, int64_t n);
};

// The loops for the best instruction set of this processor.
RowKernels row_kernels(DType type);
FlatKernels flat_kernels(DType type);
PairKernels pair_kernels(DType to, DType from);

std::string_view instruction_set();                // The one in use, such as "AVX2".
std::vector<std::string_view> instruction_sets();  // All that this processor and this build share, best first.
void use_instruction_set(std::string_view name);   // For tests. No op may be running.

}  // namespace shardfit::ops::kernels
