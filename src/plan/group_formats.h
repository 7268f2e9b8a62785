// Gives a layout's groups the formats that its Tuning names. shard/formats.h says what they are.
#pragma once

#include "plan/layout.h"

namespace shardfit {

// For a layout that is otherwise complete. With 8-bit moments, its slots start at multiples of kBlockElements.
void give_formats(ModelLayout& layout, const ModelSpec& spec, const Tuning& tuning, int ranks);

// The lengths of a rank's arrays of moments.
MomentCounts moment_lengths(const GroupSet& trained, int shards);

// "NF4 with double quantisation". Empty if nothing is packed.
std::string packed_formats(const Tuning& tuning);

}  // namespace shardfit
