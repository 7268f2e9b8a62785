// Groups whose state takes fewer bytes than the arithmetic uses: packed frozen weights, and 8-bit moments.
#pragma once

#include <vector>

#include "shard/groups.h"

namespace shardfit {

// ---- Packed groups
//
// Each segment lies in its own format, and the bytes of all are one run of 4-byte words. Those are sharded, offloaded
// and gathered like any other elements, without regard to where a record ends, and unpacked just before their use.

constexpr DType kPackedWord = DType::kFloat32;  // Only ever copied.

// Places the segments, whose formats are set, in a group that is otherwise complete.
void pack_group(Group& group, int ranks);

// Whether a packed group's words are its elements in that type, and so need no unpacking.
bool lies_as(const Group& packed, DType type);

// ---- 8-bit moments
//
// A scale serves kByteBlock elements, counted from the start of their tensor. All kBlockElements of a block of the
// group have moments of one kind, so no shard, tier or chunk ever cuts through those that share a scale.

constexpr int64_t kFewestNarrowElements = 4096;              // A smaller tensor keeps fp32 moments, as in bitsandbytes.
constexpr Bytes kMomentCodes{2};                             // Of one element.
constexpr int64_t kElementsPerMomentScale = kByteBlock / 2;  // Two moments, so two fp32 scales for each kByteBlock.

// Takes `narrow_moments` from the segments that cannot have them under that rule, and from those that share a block
// with any other that has none. A segment that starts a block and is a whole tensor keeps them, unless such a one
// follows.
void settle_moments(Group& group);

// Whole blocks of a group.
struct MomentRun {
  int64_t begin = 0;
  int64_t end = 0;
  bool narrow = false;
};

// In order, and without gaps.
std::vector<MomentRun> moment_runs(const Group& group);

// Elements by the kind of their moments.
struct MomentCounts {
  int64_t wide = 0;
  int64_t narrow = 0;
};

MomentCounts count_moments(const Group& group);

// What each rank sets aside for its shard of a group. Shards differ in their mix, and this holds any of them.
constexpr MomentCounts moment_room(MomentCounts group, int shards) {
  const int64_t shard = (group.wide + group.narrow) / shards;
  return {group.wide < shard ? group.wide : shard, group.narrow < shard ? group.narrow : shard};
}

}  // namespace shardfit
