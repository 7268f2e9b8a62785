// Matrix products with one short dimension, such as LoRA's. They are bound by memory, not by arithmetic, so each block
// is widened, multiplied and narrowed while it is in the cache.
#include <ATen/Parallel.h>

#include <algorithm>
#include <array>

#include "ops/cpu.h"
#include "ops/kernels.h"

namespace shardfit::ops::cpu {
namespace {

using kernels::Rows;
using kernels::TileKernels;

constexpr int64_t kSide = 192;

// A matrix as it lies in memory: by rows, or by columns.
struct Stored {
  explicit Stored(const Tensor& x)
      : transposed(x.stride(1) != 1), elements(transposed ? x.t() : x), loops(kernels::tile_kernels(dtype_of(x))) {}

  // Copies a block to fp32 in the same order, and returns its stride there.
  int64_t widen(float* to, int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    if (transposed) {
      std::swap(row, column);
      std::swap(rows, columns);
    }
    const int64_t stride = round_up(columns, kernels::kWidestVector);
    loops.widen({to, stride}, {elements.row(row, column), elements.stride()}, rows, columns, 1);
    return stride;
  }

  bool transposed;
  Elements elements;
  TileKernels loops;
};

class Product {
 public:
  Product(const Tensor& out, const Tensor& a, const Tensor& b, Into into)
      : out_(out), a_(a), b_(b), depth_(a.size(1)), add_(into == Into::kAdd) {}

  void block(int64_t row, int64_t rows, int64_t column, int64_t columns) {
    const Rows<float> sums{sums_.data(), round_up(columns, kernels::kWidestVector)};
    if (add_) out_.widen(sums.data, row, rows, column, columns);
    for (int64_t k = 0; k < depth_; k += kSide) {
      const int64_t depth = std::min(kSide, depth_ - k);
      load_right(k, depth, column, columns, sums.stride);
      const int64_t stride = a_.widen(left_.data(), row, rows, k, depth);
      const kernels::Strided left{left_.data(), a_.transposed ? 1 : stride, a_.transposed ? stride : 1};
      out_.loops.multiply(sums, left, {right_.data(), sums.stride}, rows, depth, columns, add_ || k > 0);
    }
    out_.loops.narrow({out_.elements.row(row, column), out_.elements.stride()}, {sums.data, sums.stride}, rows, columns,
                      1);
  }

 private:
  // The right operand must lie by rows.
  void load_right(int64_t k, int64_t depth, int64_t column, int64_t columns, int64_t stride) {
    if (!b_.transposed) {
      b_.widen(right_.data(), k, depth, column, columns);
      return;
    }
    const Rows<const float> by_columns{left_.data(), b_.widen(left_.data(), k, depth, column, columns)};
    if (columns < stride) std::fill_n(right_.data(), depth * stride, 0.0F);
    b_.loops.transpose({right_.data(), stride}, by_columns, columns, depth);
  }

  using Tile = std::array<float, kSide * kSide>;

  Stored out_;
  Stored a_;
  Stored b_;
  int64_t depth_;
  bool add_;
  alignas(64) Tile left_;
  alignas(64) Tile right_;
  alignas(64) Tile sums_;
};

}  // namespace

void thin_matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into) {
  if (out.stride(1) != 1 && out.stride(0) == 1) return thin_matmul(out.t(), b.t(), a.t(), into);
  const int64_t rows = out.size(0);
  const int64_t columns = out.size(1);
  const int64_t across = ceil_div(columns, kSide);
  at::parallel_for(0, ceil_div(rows, kSide) * across, 1, [&](int64_t begin, int64_t end) {
    Product product(out, a, b, into);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / across * kSide;
      const int64_t column = i % across * kSide;
      product.block(row, std::min(kSide, rows - row), column, std::min(kSide, columns - column));
    }
  });
}

}  // namespace shardfit::ops::cpu
