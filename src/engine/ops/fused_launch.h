// For the fused form of an op: grids, and the launch of a kernel on the installed GPU.
#pragma once

#include <algorithm>

#include "ops/form.h"
#include "ops/fused_arguments.h"
#include "ops/fused_gpu.h"

namespace shardfit::ops::fused {

Gpu& gpu();  // That of install().

struct Grid {
  int blocks;
  int threads;
};

inline int blocks_for(int64_t wanted) { return static_cast<int>(std::min<int64_t>(wanted, gpu().most_blocks())); }

inline int64_t packs_in(int64_t elements, const Tensor& of) {
  return ceil_div(elements * of.element_size(), kPackBytes);
}

inline Grid thread_for_each(int64_t items) { return {blocks_for(ceil_div(items, kMostThreads)), kMostThreads}; }
inline Grid thread_for_each_pack(const Tensor& x) { return thread_for_each(x.size(0) * packs_in(x.size(1), x)); }

// As few threads as go along the row in the same number of turns, so that few are idle in the last.
inline Grid block_for_each_row(const Tensor& x) {
  const int64_t packs = packs_in(x.size(1), x);
  return {blocks_for(x.size(0)), static_cast<int>(round_up(ceil_div(packs, ceil_div(packs, kMostThreads)), kWarp))};
}

// The kernel is compiled for the type of `typed`.
template <class Arguments>
void launch(const Tensor& typed, Grid grid, const Arguments& arguments) {
  gpu().launch({Arguments::kName, dtype_of(typed), grid.blocks, grid.threads, &arguments, sizeof(arguments)});
}

inline void* address_or_null(const Tensor& x) { return x.defined() ? x.data_ptr() : nullptr; }

}  // namespace shardfit::ops::fused
