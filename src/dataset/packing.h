// Which rows each dialect packs together. A pack only says what a batch counts: its rows never see each other.
#pragma once

#include <span>

#include "dataset/examples.h"

namespace shardfit {

// Both dialects pack this many rows at a time.
constexpr int64_t kRowsPackedTogether = 1000;

// Appends the packs of one such chunk, whose rows are numbered from `first`: each takes the longest row that still
// fits.
void pack_as_llama_factory(std::span<const int32_t> lengths, int64_t first, int64_t capacity, Examples& packs);

// Longest rows first, each into the emptiest pack. A chunk's last pack is opened again with the next chunk.
Examples pack_as_swift(std::span<const int32_t> lengths, int64_t capacity);

}  // namespace shardfit
