// The products of a block of kMostThreads, a square of 64 x 64 at a time, on the terms of ops/fused_kernels.h.
//
// Factors of any type pass through shared memory as fp32. A kernel of a 16-bit type multiplies them on the tensor cores
// from sm80, as TF32: that has fp16's digits and fp32's range, so no state or scaled gradient overflows.
#pragma once

#include "ops/fused_grouped_kernels.h"

namespace shardfit::ops::fused {

#ifdef __CUDACC_RTC__
// sums[16,32] += a[16,8] b[8,32], spread over a warp as four products of 16 x 8 x 8 are. The tests have their own.
inline void multiply_tf32(float (&sums)[4][4], const float (&a)[4], const float (&b)[4][2]) {
#if __CUDA_ARCH__ >= 800
  SHARDFIT_EACH_LANE(j, 4) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[j][0])), "r"(__float_as_uint(b[j][1])));
  }
#endif
}
#endif

namespace square {

constexpr int kSide = 64;
constexpr int kWidestStride = kSide + 8;

inline int at_most_a_side(Index count) { return count < kSide ? static_cast<int>(count) : kSide; }

// Two squares of shared memory. A kernel may use them between products, after a barrier.
inline float* shared_square(int which) {
  __shared__ Pack<float, 4> squares[2][kSide * kWidestStride / 4];
  return reinterpret_cast<float*>(squares[which]);
}

// A matrix in global memory. As a factor it is transposed if kTurned.
template <class Element, bool kTurned = false>
struct Matrix {
  Element* data;
  Index stride;
  int rows;
  int columns;
  const float* scales = nullptr;  // One for each row, if it is a factor.

  Element& operator()(int row, int column) const { return data[row * stride + column]; }
  Matrix times(const float* factors) const { return {data, stride, rows, columns, factors}; }
  Matrix<Element, !kTurned> turned() const { return {data, stride, rows, columns, scales}; }
  Matrix from_row(int row) const {
    return {data + row * stride, stride, rows - row, columns, scales != nullptr ? scales + row : nullptr};
  }
  Matrix from_column(int column) const { return {data + column, stride, rows, columns - column, scales}; }
  Matrix strip(int column) const { return {data + column, stride, rows, at_most_a_side(columns - column), scales}; }
};

// A thread's share of a square on its way to shared memory. What the matrix lacks is 0.
struct Share {
  static constexpr int kPacks = kSide * kSide / 4 / kMostThreads;

  Floats<4> packs[kPacks];

  static int row_of(int pack) { return (pack * kMostThreads + static_cast<int>(threadIdx.x)) / (kSide / 4); }
  static int column() { return static_cast<int>(threadIdx.x) % (kSide / 4) * 4; }

  template <class Element, bool kTurned>
  void fetch(const Matrix<Element, kTurned>& from) {
    SHARDFIT_EACH_LANE(pack, kPacks) {
      const int row = row_of(pack);
      packs[pack] = {};
      if (row >= from.rows || column() >= from.columns) continue;
      packs[pack] = load<4>(&from(row, column()), from.columns - column());
      const float scale = from.scales != nullptr ? from.scales[row] : 1;
      SHARDFIT_EACH_LANE(i, 4) packs[pack][i] *= scale;
    }
  }

  // The tensor cores cut 13 bits off. Half a place more makes that round to nearest, but could spoil a NaN.
  template <bool kRounded>
  void put(float* to, int stride) const {
    SHARDFIT_EACH_LANE(pack, kPacks) {
      Pack<float, 4> values;
      SHARDFIT_EACH_LANE(i, 4) {
        const unsigned bits = __float_as_uint(packs[pack].lanes[i]);
        values.lanes[i] = __uint_as_float(kRounded && (bits & 0x7fffffffU) < 0x7f7ff000U ? bits + 0x1000U : bits);
      }
      *reinterpret_cast<Pack<float, 4>*>(to + row_of(pack) * stride + column()) = values;
    }
  }
};

// A square of sums in the block's registers. Each warp has 16 rows of 32 columns, as the tensor cores deal them.
template <class T>
struct Sums {
  static constexpr bool kOnCores = sizeof(T) == 2 && kArchitecture >= 800;

  int rows;
  int columns;
  float values[4][4] = {};

  Sums(int row_count, int column_count) : rows(at_most_a_side(row_count)), columns(at_most_a_side(column_count)) {}

  static int warp_row() { return static_cast<int>(threadIdx.x) / kWarp % 4 * 16; }
  static int warp_column() { return static_cast<int>(threadIdx.x) / kWarp / 4 * 32; }
  static int group() { return static_cast<int>(threadIdx.x) % kWarp / 4; }
  static int member() { return static_cast<int>(threadIdx.x) % 4; }

  // body(row, column, this thread's sum, the same of `other`). A thread always gets the same places.
  template <class Body>
  void for_each(Sums& other, const Body& body) {
    SHARDFIT_EACH_LANE(j, 4) {
      SHARDFIT_EACH_LANE(i, 4) {
        const int row = warp_row() + group() + i / 2 * 8;
        const int column = warp_column() + 8 * j + 2 * member() + i % 2;
        if (row < rows && column < columns) body(row, column, values[j][i], other.values[j][i]);
      }
    }
  }

  template <class Body>
  void for_each(const Body& body) {
    for_each(*this, [&](int row, int column, float& sum, float& /*again*/) { body(row, column, sum); });
  }

  template <class Element>
  void write(const Matrix<Element>& to) {
    for_each([&](int row, int column, float sum) { narrow(to(row, column), sum); });
  }

  // += left right. Every thread of the block must call it. It sees what they wrote before, and once it returns, all of
  // them have read the factors.
  template <class Left, bool kLeftTurned, class Right, bool kRightTurned>
  Sums& add(const Matrix<Left, kLeftTurned>& left, const Matrix<Right, kRightTurned>& right) {
    // These strides put the 32 elements that a warp reads at once into 32 banks.
    constexpr int kLeftStride = kLeftTurned ? kWidestStride : kSide + 4;
    constexpr int kRightStride = kRightTurned ? kSide + 4 : kWidestStride;
    const int depth = kLeftTurned ? left.rows : left.columns;
    Share of_left;
    Share of_right;
    const auto fetch = [&](int first) {
      of_left.fetch(kLeftTurned ? left.from_row(first) : left.from_column(first));
      of_right.fetch(kRightTurned ? right.from_column(first) : right.from_row(first));
    };
    for (int first = 0; first < depth; first += kSide) {
      __syncthreads();
      if (first == 0) fetch(0);
      of_left.put<kOnCores>(shared_square(0), kLeftStride);
      of_right.put<kOnCores>(shared_square(1), kRightStride);
      __syncthreads();
      if (first + kSide < depth) fetch(first + kSide);
      if (warp_row() >= rows || warp_column() >= columns) continue;
      add_shared<(kLeftTurned ? 1 : kLeftStride), (kLeftTurned ? kLeftStride : 1), (kRightTurned ? kRightStride : 1),
                 (kRightTurned ? 1 : kRightStride)>(at_most_a_side(depth - first));
    }
    return *this;
  }

  // The four strides: from row to row and along the depth of the left square, and the same for the right one's columns.
  template <int kRow, int kLeftDepth, int kColumn, int kRightDepth>
  void add_shared(int depth) {
    const float* left = shared_square(0) + (warp_row() + group()) * kRow;
    if constexpr (kOnCores) {
      left += member() * kLeftDepth;
      const float* right = shared_square(1) + (warp_column() + group()) * kColumn + member() * kRightDepth;
      for (int k = 0; k < depth; k += 8, left += 8 * kLeftDepth, right += 8 * kRightDepth) {
        const float a[4] = {left[0], left[8 * kRow], left[4 * kLeftDepth], left[8 * kRow + 4 * kLeftDepth]};
        float b[4][2];
        SHARDFIT_EACH_LANE(j, 4) { SHARDFIT_EACH_LANE(i, 2) b[j][i] = right[8 * j * kColumn + 4 * i * kRightDepth]; }
        multiply_tf32(values, a, b);
      }
    } else {
      const float* right = shared_square(1) + (warp_column() + 2 * member()) * kColumn;
      for (int k = 0; k < depth; ++k, left += kLeftDepth, right += kRightDepth) {
        SHARDFIT_EACH_LANE(j, 4) {
          SHARDFIT_EACH_LANE(i, 4) values[j][i] += left[i / 2 * 8 * kRow] * right[(8 * j + i % 2) * kColumn];
        }
      }
    }
  }

  // A copy in shared memory, for all threads to see until the next product. Its stride suits a thread for each row.
  Matrix<float> shared() {
    const Matrix<float> copy{shared_square(0), kSide + 1, rows, columns};
    __syncthreads();
    write(copy);
    __syncthreads();
    return copy;
  }

  // Thread i gets the sum of row i. Every thread of the block must call it.
  float row_sum() {
    const Matrix<float> all = shared();
    const int row = static_cast<int>(threadIdx.x);
    float sum = 0;
    for (int column = 0; row < rows && column < columns; ++column) sum += all(row, column);
    return sum;
  }
};

}  // namespace square
}  // namespace shardfit::ops::fused
