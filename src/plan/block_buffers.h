// The buffers that blocks ask for, summed over a model's layers: how large each is, and where a layer's share lies.
#pragma once

#include <array>
#include <vector>

#include "arch/description.h"
#include "shard/sweep_limits.h"

namespace shardfit {

// What a saved buffer's layers keep comes first, the last layer's at the start. The recomputed layers share what
// follows. A cached buffer has its layers in the same order. Sizes are in elements.
struct BlockBuffer {
  std::string_view name;
  BufferUse use = BufferUse::kScratch;
  ElementKind element = ElementKind::kCompute;
  std::array<Room, 3> largest{};  // Of any layer, by Extent.
  std::vector<Room> of_last;      // [n]: the sum over the last n layers.

  int64_t kept(int64_t layers, const SweepLimits& limits) const;  // By the last this many.
  int64_t shared(const SweepLimits& limits) const;
  int64_t room(int64_t kept_layers, const SweepLimits& limits) const;  // All of a saved or a scratch buffer.
  int64_t cached(int64_t layers, int64_t context_tokens) const;        // By the last this many, for one sequence.
};

// Enters the buffers of one of `layers` into `all`, and returns the index there of each. Call it for the layers in
// order.
std::vector<int> add_block_buffers(const std::vector<DescribedBuffer>& described, int64_t layer, int64_t layers,
                                   std::vector<BlockBuffer>& all);

// No two tiles of a sweep have the same. `pass` counts the passes before this one, and `token` is the tile's first.
int64_t tile_ordinal(int64_t pass, int64_t token, const SweepLimits& limits);

Bytes size_of(ElementKind element, DType compute);

}  // namespace shardfit
