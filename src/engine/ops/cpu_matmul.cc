// Cuts a matrix product into tiles, and shares them among the threads.
#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <new>

#include "ops/cpu.h"
#include "ops/kernels.h"
#include "ops/portable.h"
#include "ops/product_kernels.h"

namespace shardfit::ops::cpu {
namespace {

using kernels::Factor;
using kernels::kTileSide;
using kernels::Product;

constexpr int64_t kFewRows = 4;
constexpr int64_t kWorkOfOneThread = int64_t{1} << 16;  // Multiplications. Fewer take less time than waking it.

// The calling thread's, for as long as it lives. The plan's reserve for each thread covers it.
float* workspace() {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  constexpr int64_t kBytes = round_up(kernels::kProductWorkspace * int64_t{sizeof(float)}, kHugePage);
  thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  if (!memory) {
    memory.reset(std::aligned_alloc(kHugePage, kBytes));
    if (!memory) throw std::bad_alloc();
    madvise(memory.get(), kBytes, MADV_HUGEPAGE);  // Also keeps the packed block from colliding in the cache.
  }
  return static_cast<float*>(memory.get());
}

// x is [lines, depth]. The stride of a dimension of size 1 means nothing.
Factor factor_of(const Tensor& x) {
  const bool along_depth = x.stride(1) == 1 || x.size(1) == 1;
  return {x.const_data_ptr(), along_depth || x.size(0) > 1 ? x.stride(0) : 1, along_depth ? 1 : x.stride(1)};
}

Factor from_line(Factor factor, int64_t line, DType type) {
  factor.data = static_cast<const char*>(factor.data) + (size_of(type) * (line * factor.line_stride)).count;
  return factor;
}

struct Tiles {
  int64_t rows;  // Of one tile.
  int64_t columns;
};

// Equal tiles, as many for each thread, and as square as that allows: each packs its own parts of both factors.
Tiles tiles_for(const Product& product, int64_t threads) {
  int64_t side = kTileSide;
  if (product.factors == DType::kFloat32 && product.left.depth_stride == 1) side = 4 * kTileSide;
  if (product.result != DType::kFloat32 && product.depth <= 64) side = 192;  // Its fp32 sums stay in the cache.
  const int64_t least_down = ceil_div(product.rows, side);
  const int64_t least_across = ceil_div(product.columns, side);
  // A narrow result may be computed as its transpose, and its rows then have to fill vectors.
  const int64_t row_step = product.columns < 16 ? 8 * kernels::kTileRowStep : kernels::kTileRowStep;
  Tiles best{};
  int64_t best_cost = 0;
  for (int64_t down = least_down; down < least_down + threads; ++down) {
    const int64_t rounds = ceil_div(down * least_across, threads);
    const Tiles tiles{round_up(ceil_div(product.rows, down), row_step),
                      round_up(ceil_div(product.columns, rounds * threads / down), kernels::kTileColumnStep)};
    // Packing an element takes about as long as this many multiplications.
    constexpr int64_t kPacking = 12;
    const int64_t cost = rounds * (tiles.rows * tiles.columns + kPacking * (tiles.rows + tiles.columns));
    if (best_cost == 0 || cost < best_cost) {
      best = tiles;
      best_cost = cost;
    }
  }
  return best;
}

Product product_of(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale) {
  return {.factors = dtype_of(a),
          .result = dtype_of(out),
          .out = out.data_ptr(),
          .out_stride = out.stride(0),
          .left = factor_of(a),
          .right = factor_of(b.t()),
          .rows = out.size(0),
          .columns = out.size(1),
          .depth = a.size(1),
          .scale = static_cast<float>(scale),
          .add = into == Into::kAdd,
          .few_rows = out.size(0) <= kFewRows};
}

int64_t work_of(const Product& product) { return product.rows * product.columns * product.depth; }
int64_t threads_for(int64_t work) { return std::min<int64_t>(at::get_num_threads(), ceil_div(work, kWorkOfOneThread)); }

int64_t count_of(const Product& whole, Tiles tiles) {
  return ceil_div(whole.rows, tiles.rows) * ceil_div(whole.columns, tiles.columns);
}

Product tile_of(const Product& whole, Tiles tiles, int64_t index) {
  const int64_t across = ceil_div(whole.columns, tiles.columns);
  const int64_t row = index / across * tiles.rows;
  const int64_t column = index % across * tiles.columns;
  Product tile = whole;
  tile.out = static_cast<char*>(whole.out) + (size_of(whole.result) * (row * whole.out_stride + column)).count;
  tile.left = from_line(whole.left, row, whole.factors);
  tile.right = from_line(whole.right, column, whole.factors);
  tile.rows = std::min(tiles.rows, whole.rows - row);
  tile.columns = std::min(tiles.columns, whole.columns - column);
  return tile;
}

}  // namespace

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale) {
  if (out.stride(1) != 1 && out.size(1) > 1) return cpu::matmul(out.t(), b.t(), a.t(), into, scale);
  // Without any of our instruction sets, BLAS may still have one.
  if (a.scalar_type() == at::kFloat && kernels::instruction_set() == "SCALAR") {
    return portable::matmul(out, a, b, into, scale);
  }
  const Product whole = product_of(out, a, b, into, scale);
  const int64_t threads = threads_for(work_of(whole));
  const Tiles tiles = tiles_for(whole, threads);
  const int64_t count = count_of(whole, tiles);
  const kernels::MultiplyTile multiply = kernels::tile_multiplier();
  at::parallel_for(0, count, ceil_div(count, threads), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) multiply(tile_of(whole, tiles, i), workspace());
  });
}

// Threads take the tiles as they come free, the largest first. Who computes a tile does not change its bits.
void multiply_all(const std::vector<Multiplication>& products, Into into, double scale) {
  constexpr int64_t kTilesOfThread = 4;  // At least, so that none is left to finish alone for long.
  int64_t work = 0;
  for (const Multiplication& each : products) work += each.out.numel() * each.a.size(1);
  if (work == 0) return;
  const int64_t threads = threads_for(work);
  std::vector<Product> queue;
  for (const Multiplication& each : products) {
    const Product whole = product_of(each.out, each.a, each.b, into, scale);
    const Tiles tiles =
        tiles_for(whole, std::min(threads, ceil_div(work_of(whole), ceil_div(work, kTilesOfThread * threads))));
    for (int64_t i = 0; i < count_of(whole, tiles); ++i) queue.push_back(tile_of(whole, tiles, i));
  }
  std::ranges::stable_sort(queue, std::greater(), work_of);
  const kernels::MultiplyTile multiply = kernels::tile_multiplier();
  std::atomic<std::size_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (std::size_t i = next++; i < queue.size(); i = next++) multiply(queue[i], workspace());
  });
}

}  // namespace shardfit::ops::cpu
