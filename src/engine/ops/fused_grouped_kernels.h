// The grouped products of ops/experts.h, on the terms of ops/fused_kernels.h.
//
// They are ours because cuBLAS takes the groups' sizes from the host, and ATen's grouped product allocates its result,
// has no fp32 one for 16-bit factors, and waits for the sizes on all but two kinds of card.
//
// A block computes a tile of 128 x 128, and each of its eight warps 64 x 32 of that. Slices of both factors, 64 bytes
// deep, pass through three stages of shared memory, two of which are on their way while the third is multiplied.
#pragma once

#include "ops/fused_experts_arguments.h"
#include "ops/fused_kernels.h"

namespace shardfit::ops::fused {

// ---- The card's instructions. The tests have their own (tests/cpp/support/emulated_tensor_cores.h).

#ifdef __CUDACC_RTC__
constexpr int kArchitecture = __CUDA_ARCH__;

inline unsigned shared_address(const void* pointer) { return static_cast<unsigned>(__cvta_generic_to_shared(pointer)); }

// Fills 16 bytes of shared memory with the first `bytes` at `from`, and zeros. They arrive by wait_for_copies().
inline void start_copy(void* to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
#else
  using Bytes = Pack<char, kPackBytes>;
  if (bytes == kPackBytes) {
    *static_cast<Bytes*>(to) = *static_cast<const Bytes*>(from);
  } else {
    for (int i = 0; i < kPackBytes; ++i) static_cast<char*>(to)[i] = i < bytes ? static_cast<const char*>(from)[i] : 0;
  }
#endif
}

inline void end_batch_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// For all of this thread's batches but the last kLeft.
template <int kLeft>
void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
#endif
}

// Four 8 x 8 matrices of 16 bits. Lanes 8i to 8i + 7 each name one row of the i-th.
template <bool kTransposed>
void load_matrices(unsigned (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sums[16,8] += a[16,16] b[16,8], each spread over a warp.
template <bool kBFloat16>
void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b_first, unsigned b_second) {
  if constexpr (kBFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
  } else if constexpr (kArchitecture >= 800) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_first), "r"(b_second));
  } else {
    SHARDFIT_EACH_LANE(half, 2) {
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                   : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                   : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b_first : b_second));
    }
  }
}
#endif

template <class T>
constexpr bool kIsBFloat16 = false;
template <>
inline constexpr bool kIsBFloat16<BFloat16> = true;

template <class T>
constexpr bool kOnTensorCores = sizeof(T) == 2 && kArchitecture >= (kIsBFloat16<T> ? 800 : 750);

// ---- Factors

constexpr int kProductStages = 3;
constexpr int kSlicePacks = 4 * kProductTile;

template <class T>
using Slice = Pack<T, kRowPack<T>>[kSlicePacks];

// One tile's part of a factor, as lines that run along the depth: rows of the left one, columns of the right one.
// kAlongDepth: the elements of a line are neighbours in memory. Otherwise those of one depth are.
template <class T, bool kAlongDepth>
struct TileFactor {
  static constexpr int N = kRowPack<T>;
  static constexpr int kDepth = 4 * N;                                    // Of a slice.
  static constexpr int kPacksOfRun = kAlongDepth ? 4 : kProductTile / N;  // A run is a slice's neighbours in memory.

  const T* data;
  Index stride;  // From run to run.
  int lines;     // That exist, from the tile's first on.

  // Packs are swapped about within a run, so that the same pack of eight successive runs lies in eight banks.
  static int place(int run, int pack) { return run * kPacksOfRun + (pack ^ (kAlongDepth ? (run >> 1) & 3 : run & 7)); }

  // What does not exist becomes zeros.
  void fetch(Slice<T>& to, int first_depth, int depth) const {
    SHARDFIT_EACH_LANE(turn, kSlicePacks / kMostThreads) {
      const int item = turn * kMostThreads + static_cast<int>(threadIdx.x);
      const int run = item / kPacksOfRun;
      const int pack = item % kPacksOfRun;
      const int line = kAlongDepth ? run : pack * N;
      const int at_depth = first_depth + (kAlongDepth ? pack * N : run);
      const int left = line >= lines || at_depth >= depth ? 0 : kAlongDepth ? depth - at_depth : lines - line;
      const T* from = left == 0 ? data : data + (kAlongDepth ? line * stride + at_depth : at_depth * stride + line);
      Pack<T, N>& slot = to[place(run, pack)];
      if (reinterpret_cast<unsigned long long>(from) % kPackBytes == 0) {
        start_copy(&slot, from, (left < N ? left : N) * static_cast<int>(sizeof(T)));
      } else {
        SHARDFIT_EACH_LANE(i, N) slot.lanes[i] = i < left ? from[i] : T{};
      }
    }
  }

  static float element(const Slice<T>& slice, int line, int depth) {
    return widen(kAlongDepth ? slice[place(line, depth / N)].lanes[depth % N]
                             : slice[place(depth, line / N)].lanes[line % N]);
  }

  // 16 lines, 16 deep. The matrices are the first and the last eight lines of the first half, and then of the second.
  static void load_fragment(unsigned (&to)[4], const Slice<T>& slice, int line, int depth) {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    line += lane & 8;
    depth += lane / 16 * 8;
    load_matrices<!kAlongDepth>(
        to, &slice[kAlongDepth ? place(line + lane % 8, depth / N) : place(depth + lane % 8, line / N)]);
  }
};

// ---- One tile

// A thread's sums lie as the tensor cores have them. Of each 16 x 8 patch of its warp's part, it has two neighbouring
// columns of the rows `lane / 4` and eight more.
template <class T, bool kLeftAlongDepth, bool kRightAlongDepth>
struct ProductTile {
  using Left = TileFactor<T, kLeftAlongDepth>;
  using Right = TileFactor<T, kRightAlongDepth>;

  Left left;
  Right right;
  float sums[4][4][4] = {};

  static int warp_row() { return static_cast<int>(threadIdx.x) / kWarp % 2 * 64; }
  static int warp_column() { return static_cast<int>(threadIdx.x) / kWarp / 2 * 32; }
  static int row_of(int patch, int half) { return warp_row() + 16 * patch + 8 * half + threadIdx.x % kWarp / 4; }
  static int column_of(int patch) { return warp_column() + 8 * patch + threadIdx.x % 4 * 2; }

  // An expert's last tile is mostly empty, and an adapter's always.
  void add_slices(const Slice<T>& a, const Slice<T>& b) {
    if (warp_row() >= left.lines || warp_column() >= right.lines) return;
    if constexpr (kOnTensorCores<T>) {
      SHARDFIT_EACH_LANE(half, 2) {
        unsigned columns[2][4];
        SHARDFIT_EACH_LANE(j, 2) Right::load_fragment(columns[j], b, warp_column() + 16 * j, 16 * half);
        SHARDFIT_EACH_LANE(i, 4) {
          if (warp_row() + 16 * i >= left.lines) continue;
          unsigned rows[4];
          Left::load_fragment(rows, a, warp_row() + 16 * i, 16 * half);
          SHARDFIT_EACH_LANE(j, 4) {
            multiply_fragments<kIsBFloat16<T>>(sums[i][j], rows, columns[j / 2][j % 2], columns[j / 2][j % 2 + 2]);
          }
        }
      }
    } else {
      for (int depth = 0; depth < Left::kDepth; ++depth) {
        Floats<8> columns;
        SHARDFIT_EACH_LANE(j, 8) columns[j] = Right::element(b, column_of(j / 2) + j % 2, depth);
        SHARDFIT_EACH_LANE(i, 8) {
          const float row = Left::element(a, row_of(i / 2, i % 2), depth);
          SHARDFIT_EACH_LANE(j, 8) sums[i / 2][j / 2][i % 2 * 2 + j % 2] += row * columns[j];
        }
      }
    }
  }

  void multiply(Slice<T> (&stages)[kProductStages][2], int depth) {
    const int slices = (depth + Left::kDepth - 1) / Left::kDepth;
    const auto fetch = [&](int slice) {
      if (slice < slices) {
        left.fetch(stages[slice % kProductStages][0], slice * Left::kDepth, depth);
        right.fetch(stages[slice % kProductStages][1], slice * Left::kDepth, depth);
      }
      end_batch_of_copies();
    };
    for (int slice = 0; slice < kProductStages - 1; ++slice) fetch(slice);
    for (int slice = 0; slice < slices; ++slice) {
      wait_for_copies<kProductStages - 2>();
      __syncthreads();  // All of this slice has arrived, and no warp still reads the one before it.
      fetch(slice + kProductStages - 1);
      add_slices(stages[slice % kProductStages][0], stages[slice % kProductStages][1]);
    }
    __syncthreads();
  }

  template <class Result>
  void write(Result* out, const Grouped& in) const {
    SHARDFIT_EACH_LANE(i, 8) {
      const int row = row_of(i / 2, i % 2);
      SHARDFIT_EACH_LANE(j, 4) {
        const int columns = row < left.lines ? right.lines - column_of(j) : 0;
        if (columns <= 0) continue;
        Result* to = out + static_cast<Index>(row) * in.columns + column_of(j);
        Floats<2> pair = load<2>(to, in.add ? columns : 0);
        SHARDFIT_EACH_LANE(c, 2) pair[c] += sums[i / 2][j][i % 2 * 2 + c] * in.scale;
        store(to, columns, pair);
      }
    }
  }
};

// ---- All tiles

// body(expert, first row of the tile, first column), for the block's share of the tiles of all results. Blocks that run
// together take a band of rows, whose factors then stay in the cache.
template <class RowsOf, class Body>
void for_each_product_tile(const Grouped& in, const RowsOf& rows_of, const Body& body) {
  constexpr int kBand = 8;
  const int across = (in.columns + kProductTile - 1) / kProductTile;
  int tile = static_cast<int>(blockIdx.x);
  for (int expert = 0; expert < in.experts; ++expert) {
    const int down = (rows_of(expert) + kProductTile - 1) / kProductTile;
    for (; tile < down * across; tile += static_cast<int>(gridDim.x)) {
      const int top = tile / (kBand * across) * kBand;
      const int height = down - top < kBand ? down - top : kBand;
      const int within = tile - top * across;
      body(expert, (top + within % height) * kProductTile, within / height * kProductTile);
    }
    tile -= down * across;
  }
}

template <class T, bool kTransposed>
void multiply_grouped(const Grouped& in, Slice<T> (&stages)[kProductStages][2]) {
  const auto rows_of = [&](int expert) { return in.starts[expert + 1] - in.starts[expert]; };
  const Index depth = in.a_width;
  for_each_product_tile(in, rows_of, [&](int expert, int row, int column) {
    const Index first = in.starts[expert] + row;
    const T* b = static_cast<const T*>(in.b) + expert * depth * in.columns + column * (kTransposed ? depth : 1);
    ProductTile<T, true, kTransposed> tile{{static_cast<const T*>(in.a) + first * depth, depth, rows_of(expert) - row},
                                           {b, kTransposed ? depth : in.columns, in.columns - column}};
    tile.multiply(stages, in.a_width);
    if (in.wide) {
      tile.write(static_cast<float*>(in.out) + first * in.columns + column, in);
    } else {
      tile.write(static_cast<T*>(in.out) + first * in.columns + column, in);
    }
  });
}

template <class T>
void run(const GroupedProduct& a) {
  __shared__ Slice<T> stages[kProductStages][2];
  if (a.transposed) {
    multiply_grouped<T, true>(a.in, stages);
  } else {
    multiply_grouped<T, false>(a.in, stages);
  }
}

template <class T>
void run(const GroupedWeightGradient& a) {
  __shared__ Slice<T> stages[kProductStages][2];
  const Grouped& in = a.in;
  const auto rows_of = [&](int /*expert*/) { return in.a_width; };
  for_each_product_tile(in, rows_of, [&](int expert, int row, int column) {
    const Index first = in.starts[expert];
    const int depth = in.starts[expert + 1] - in.starts[expert];
    if (depth == 0 && in.add) return;
    ProductTile<T, false, false> tile{
        {static_cast<const T*>(in.a) + first * in.a_width + row, in.a_width, in.a_width - row},
        {static_cast<const T*>(in.b) + first * in.columns + column, in.columns, in.columns - column}};
    tile.multiply(stages, depth);
    tile.write(static_cast<float*>(in.out) + (static_cast<Index>(expert) * in.a_width + row) * in.columns + column, in);
  });
}

}  // namespace shardfit::ops::fused
