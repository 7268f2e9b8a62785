// The tuned form: SIMD loops (ops/kernels.h) on ATen's threads. Only attention allocates.
// A result depends on the operands, the instruction set and the number of threads alone.
#pragma once

#include "ops/form.h"

namespace shardfit::ops::cpu {

extern const Form kForm;

// The members that have a file of their own.
void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, const Tensor& scratch);
void attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
               const AttentionShape& shape);
void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const PackedRows& rows, const AttentionShape& shape);

// convert() for two matrices whose rows are contiguous but may lie apart.
void convert_matrix(const Tensor& to, const Tensor& from);

double sum_squares(const Tensor& x);

}  // namespace shardfit::ops::cpu
