// The portable form: compositions of ATen calls. CUDA runs it, and tests run it on the CPU as well.
//
// It never reads a value on the host, so it never waits for the device. Its temporaries keep within base/scratch.h.
// Like transformers, it rounds SwiGLU's intermediate products to the compute type, which halves their memory traffic.
#pragma once

#include "base/scratch.h"
#include "ops/form.h"

namespace shardfit::ops::portable {

extern const Form kForm;

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, const Tensor& scratch);

// kFlash and kEfficient call operators that ATen implements for CUDA only.
void attention_with(AttentionKernel kernel, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                    const PackedRows& rows, const AttentionShape& shape);
void attention_backward_with(AttentionKernel kernel, const Tensor& qkv, const Tensor& d_out, const Tensor& out,
                             const Tensor& log_sums, const PackedRows& rows, const AttentionShape& shape);

}  // namespace shardfit::ops::portable
