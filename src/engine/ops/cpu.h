// The tuned form: SIMD loops (ops/kernels.h) on ATen's threads. Only attention allocates.
// A result depends on the operands, the instruction set and the number of threads alone.
#pragma once

#include "ops/form.h"

namespace shardfit::ops::cpu {

extern const Form kForm;

// The members that have a file of their own.
void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale);
void attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
               const AttentionShape& shape);
void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const PackedRows& rows, const AttentionShape& shape);

// Many products at once, whose results do not overlap: as matmul() on each, but a thread takes whole small ones.
struct Multiplication {
  Tensor out;  // Not empty, and its rows are contiguous.
  Tensor a;
  Tensor b;
};
void multiply_all(const std::vector<Multiplication>& products, Into into, double scale);

// The addresses of a tensor's elements.
class Elements {
 public:
  explicit Elements(const Tensor& x)
      : data_(static_cast<char*>(x.data_ptr())), size_(x.element_size()), stride_(x.dim() == 2 ? x.stride(0) : 0) {}

  void* operator[](int64_t index) const { return data_ + index * size_; }
  void* row(int64_t index, int64_t column = 0) const { return (*this)[index * stride_ + column]; }
  int64_t stride() const { return stride_; }

 private:
  char* data_;
  int64_t size_;
  int64_t stride_;
};

}  // namespace shardfit::ops::cpu
