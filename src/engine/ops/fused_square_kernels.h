// The products of a block of kMostThreads, a square of 64 x 64 at a time, on the terms of ops/fused_kernels.h.
//
// Factors of any type pass through shared memory as fp32. A kernel of a 16-bit type multiplies them on the tensor cores
// from sm80, as TF32: that has fp16's digits and fp32's range, so no state or scaled gradient overflows.
#pragma once

#include "ops/fused_grouped_kernels.h"

namespace shardfit::ops::fused {

#ifdef __CUDACC_RTC__
#define SHARDFIT_OUT_OF_LINE __noinline__
#else
#define SHARDFIT_OUT_OF_LINE
#endif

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

template <class T>
constexpr bool kAsTf32 = sizeof(T) == 2 && kArchitecture >= 800;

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
  int stride;
  int rows;
  int columns;
  const float* scales = nullptr;  // One for each row, if it is a factor.

  Element& operator()(int row, int column) const { return data[row * stride + column]; }
  Matrix times(const float* factors) const { return {data, stride, rows, columns, factors}; }
  Matrix<Element, !kTurned> turned() const { return {data, stride, rows, columns, scales}; }
  Matrix from_row(int row) const {
    return {data + row * stride, stride, rows - row, columns, scales != nullptr ? scales + row : nullptr};
  }
  Matrix strip(int column) const { return {data + column, stride, rows, at_most_a_side(columns - column), scales}; }
};

// A factor of a kernel of type T, whose elements are T or fp32.
struct Operand {
  const void* data;
  const float* scales;
  int stride;
  int rows;
  int columns;
  bool wide;
  bool rows_are_depth;

  int depth() const { return rows_are_depth ? rows : columns; }

  // In shared memory. It puts the 32 elements that a warp reads at once into 32 banks.
  int shared_stride() const { return rows_are_depth ? kWidestStride : kSide + 4; }
  int line_step() const { return rows_are_depth ? 1 : shared_stride(); }
  int depth_step() const { return rows_are_depth ? shared_stride() : 1; }
};

// A thread's share of a square on its way to shared memory. What the matrix lacks is 0.
template <class T>
struct Share {
  static constexpr int kPacks = kSide * kSide / 4 / kMostThreads;

  Floats<4> packs[kPacks];

  static int row_of(int pack) { return (pack * kMostThreads + static_cast<int>(threadIdx.x)) / (kSide / 4); }
  static int own_column() { return static_cast<int>(threadIdx.x) % (kSide / 4) * 4; }

  void fetch(const Operand& from, int depth) {
    const int column = own_column() + (from.rows_are_depth ? 0 : depth);
    SHARDFIT_EACH_LANE(pack, kPacks) {
      const int row = row_of(pack) + (from.rows_are_depth ? depth : 0);
      packs[pack] = {};
      if (row >= from.rows || column >= from.columns) continue;
      const int at = row * from.stride + column;
      packs[pack] = from.wide ? load<4>(static_cast<const float*>(from.data) + at, from.columns - column)
                              : load<4>(static_cast<const T*>(from.data) + at, from.columns - column);
      const float scale = from.scales != nullptr ? from.scales[row] : 1;
      SHARDFIT_EACH_LANE(i, 4) packs[pack][i] *= scale;
    }
  }

  // The tensor cores cut 13 bits off. Half a place more makes that round to nearest, but could spoil a NaN.
  void put(float* to, int stride) const {
    SHARDFIT_EACH_LANE(pack, kPacks) {
      Pack<float, 4> values;
      SHARDFIT_EACH_LANE(i, 4) {
        const unsigned bits = __float_as_uint(packs[pack].lanes[i]);
        values.lanes[i] = __uint_as_float(kAsTf32<T> && (bits & 0x7fffffffU) < 0x7f7ff000U ? bits + 0x1000U : bits);
      }
      *reinterpret_cast<Pack<float, 4>*>(to + row_of(pack) * stride + own_column()) = values;
    }
  }
};

// A square of sums in the block's registers. Each warp has 16 rows of 32 columns, as the tensor cores deal them.
template <class T>
struct Sums {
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
    *this =
        plus(*this, {left.data, left.scales, left.stride, left.rows, left.columns, sizeof(Left) == 4, kLeftTurned},
             {right.data, right.scales, right.stride, right.rows, right.columns, sizeof(Right) == 4, !kRightTurned});
    return *this;
  }

  // A kernel has a dozen products. Inline, they would take seconds to compile, and more registers than a thread has.
  static SHARDFIT_OUT_OF_LINE Sums plus(Sums sums, Operand left, Operand right) {
    Share<T> of_left;
    Share<T> of_right;
    __syncthreads();
    for (int first = -kSide; first < left.depth(); first += kSide) {
      if (first > 0) __syncthreads();
      if (first >= 0) {
        of_left.put(shared_square(0), left.shared_stride());
        of_right.put(shared_square(1), right.shared_stride());
        __syncthreads();
      }
      if (first + kSide < left.depth()) {  // The next squares arrive while these are multiplied.
        of_left.fetch(left, first + kSide);
        of_right.fetch(right, first + kSide);
      }
      if (first >= 0 && warp_row() < sums.rows && warp_column() < sums.columns) {
        sums.add_shared(left, right, at_most_a_side(left.depth() - first));
      }
    }
    return sums;
  }

  void add_shared(const Operand& of_left, const Operand& of_right, int depth) {
    const int row = of_left.line_step(), left_step = of_left.depth_step();
    const int column = of_right.line_step(), right_step = of_right.depth_step();
    const float* left = shared_square(0) + (warp_row() + group()) * row;
    if constexpr (kAsTf32<T>) {
      left += member() * left_step;
      const float* right = shared_square(1) + (warp_column() + group()) * column + member() * right_step;
      for (int k = 0; k < depth; k += 8, left += 8 * left_step, right += 8 * right_step) {
        const float a[4] = {left[0], left[8 * row], left[4 * left_step], left[8 * row + 4 * left_step]};
        float b[4][2];
        SHARDFIT_EACH_LANE(j, 4) { SHARDFIT_EACH_LANE(i, 2) b[j][i] = right[8 * j * column + 4 * i * right_step]; }
        multiply_tf32(values, a, b);
      }
    } else {
      const float* right = shared_square(1) + (warp_column() + 2 * member()) * column;
      for (int k = 0; k < depth; ++k, left += left_step, right += right_step) {
        SHARDFIT_EACH_LANE(j, 4) {
          SHARDFIT_EACH_LANE(i, 4) values[j][i] += left[i / 2 * 8 * row] * right[(8 * j + i % 2) * column];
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
