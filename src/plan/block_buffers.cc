#include "plan/block_buffers.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit {
namespace {

int64_t elements_in(const Room& room, Extent extent, const SweepLimits& limits) {
  const int64_t tokens = extent == Extent::kTile   ? limits.tile()
                         : extent == Extent::kPass ? limits.pass_tokens
                                                   : limits.tokens;
  const int64_t tiles = extent == Extent::kSweep ? tile_ordinal(limits.rows, limits.tokens, limits) : 1;
  return room.width * tokens + room.fixed * tiles + room.per_row * std::min(limits.rows, tokens);
}

}  // namespace

int64_t BlockBuffer::kept(int64_t layers, const SweepLimits& limits) const {
  return elements_in(of_last[layers], Extent::kSweep, limits);
}

int64_t BlockBuffer::shared(const SweepLimits& limits) const {
  int64_t most = 0;
  for (const Extent extent : {Extent::kTile, Extent::kPass, Extent::kSweep}) {
    most = std::max(most, elements_in(largest[static_cast<int>(extent)], extent, limits));
  }
  return most;
}

int64_t BlockBuffer::room(int64_t kept_layers, const SweepLimits& limits) const {
  if (use != BufferUse::kSaved) return shared(limits);
  return kept(kept_layers, limits) + (kept_layers + 1 < std::ssize(of_last) ? shared(limits) : 0);
}

int64_t BlockBuffer::cached(int64_t layers, int64_t context_tokens) const {
  return of_last[layers].width * context_tokens + of_last[layers].fixed;
}

std::vector<int> add_block_buffers(const std::vector<DescribedBuffer>& described, int64_t layer, int64_t layers,
                                   std::vector<BlockBuffer>& all) {
  std::vector<int> indices;
  for (const DescribedBuffer& own : described) {
    const auto index = static_cast<int>(std::ranges::find(all, own.name, &BlockBuffer::name) - all.begin());
    if (index == std::ssize(all)) all.push_back({own.name, own.use, own.element, {}, std::vector<Room>(layers + 1)});
    BlockBuffer& buffer = all[index];
    SHARDFIT_ASSERT(buffer.use == own.use && buffer.element == own.element);
    SHARDFIT_ASSERT(own.use == BufferUse::kScratch || std::ranges::count(indices, index) == 0);
    Room& most = buffer.largest[static_cast<int>(own.extent)];
    most = {std::max(most.width, own.room.width), std::max(most.fixed, own.room.fixed),
            std::max(most.per_row, own.room.per_row)};
    for (int64_t last = layers - layer; last <= layers; ++last) {
      buffer.of_last[last].width += own.room.width;
      buffer.of_last[last].fixed += own.room.fixed;
    }
    indices.push_back(index);
  }
  return indices;
}

int64_t tile_ordinal(int64_t pass, int64_t token, const SweepLimits& limits) {
  return pass + (limits.tile_tokens > 0 ? token / limits.tile_tokens : 0);
}

Bytes size_of(ElementKind element, DType compute) {
  return element == ElementKind::kCompute ? size_of(compute) : Bytes{4};
}

}  // namespace shardfit
