// The CPU's matrix product for one tile of the result, on the calling thread.
//
// It is ours because the wheel's BLAS keeps to AVX2 on AMD processors, has no fp32 result for 16-bit operands, and
// without 16-bit instructions multiplies those at a tenth of its speed.
#pragma once

#include <cstdint>

#include "base/dtype.h"

namespace shardfit::ops::kernels {

// A factor, seen as lines that run along the depth: the rows of the left one, the columns of the right one.
// The strides count elements, and one of them is 1.
struct Factor {
  const void* data;
  int64_t line_stride;
  int64_t depth_stride;
};

// out[rows,columns] = scale * left[rows,depth] right[depth,columns], or +=. No count is 0.
struct Product {
  DType factors;
  DType result;  // The same, or fp32.
  void* out;
  int64_t out_stride;
  Factor left;
  Factor right;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  float scale;
  bool add;
  bool few_rows;  // The whole result has too few to repay packing the right factor.
};

// Bounds the rows and the columns of a tile, unless both factors are fp32 and the left one's depth_stride is 1.
constexpr int64_t kTileSide = 1152;
constexpr int64_t kTileRowStep = 6;  // Tiles run fastest at multiples of these two.
constexpr int64_t kTileColumnStep = 64;

// The depth is taken in blocks of at most this many 32-bit words.
constexpr int64_t kBlockDepth = 640;
constexpr int64_t kRightBlockWords = int64_t{1} << 18;
constexpr int64_t kProductWorkspace = kRightBlockWords + (kTileSide + 64) * kBlockDepth + kTileSide * kTileSide;

// `workspace` has kProductWorkspace elements, and starts on a cache line.
using MultiplyTile = void (*)(const Product& product, float* workspace);
MultiplyTile tile_multiplier();

// Multiplies and adds in registers for about a millisecond, with nothing to wait for, and returns the FLOP done. No
// product runs faster. `paired`: with the bf16 instruction, which the processor must have.
double run_at_peak(bool paired);

bool has_bf16_instructions();
void use_bf16_instructions(bool use);  // For tests and benchmarks. No op may be running.

}  // namespace shardfit::ops::kernels
