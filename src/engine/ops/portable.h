// The portable form: compositions of ATen calls. CUDA runs it where there is no fused kernel; tests do on the CPU.
//
// It never reads a value on the host, so it never waits for the device. Its temporaries keep within base/scratch.h.
// Like transformers, it rounds an activation's intermediate products to the compute type, which halves their memory
// traffic.
#pragma once

#include "base/scratch.h"
#include "ops/form.h"

namespace shardfit::ops::portable {

extern const Form kForm;

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale);

// ops/dropout_noise.h on int32 tensors. Seeds and indices broadcast against each other.
Tensor token_seeds(const Tensor& keys, std::uint32_t site);
Tensor draw(const Tensor& seeds, const Tensor& indices);
Tensor dropout_factors(const Tensor& seeds, const Tensor& indices, double probability);  // fp32

// int32: first, first + 1, ...
Tensor count_up(int64_t first, int64_t count, at::Device device);

// kFlash and kEfficient call operators that ATen implements for CUDA only.
void attention_with(AttentionKernel kernel, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                    const PackedRows& rows, const AttentionShape& shape);
void attention_backward_with(AttentionKernel kernel, const Tensor& qkv, const Tensor& d_out, const Tensor& out,
                             const Tensor& log_sums, const PackedRows& rows, const AttentionShape& shape);

}  // namespace shardfit::ops::portable
