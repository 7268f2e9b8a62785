// Groups: the units that are sharded, gathered and reduced. This is all that zero/ knows of a model.
#pragma once

#include <string>
#include <vector>

#include "base/format.h"

namespace shardfit {

// Shards, and the borders between tiers, are multiples of this many elements: whole 4096-byte disk blocks at any width.
constexpr int64_t kBlockElements = 2048;

// A run of elements of one named tensor.
struct Segment {
  std::string name;
  int64_t tensor_offset = 0;  // Of its first element within the tensor.
  int64_t offset = 0;         // Within the group.
  int64_t elements = 0;
  bool decay = true;
  double rate = 1;           // Multiplies the learning rate.
  double initial_bound = 0;  // If no file holds the tensor, it starts uniform within plus and minus this.

  // See shard/formats.h.
  Format format = {};           // In a packed group.
  Bytes stored_at = {};         // Within a packed group's words.
  bool narrow_moments = false;  // Adam's moments have 8 bits.
};

// A flat run of segments, in order of offset. The gaps between them hold zeros.
struct Group {
  std::vector<Segment> segments;
  int64_t elements = 0;  // Padded, so that every rank's shard is a whole number of blocks.
  int64_t words = 0;     // If the group is packed: its length as stored, padded likewise.

  int64_t stored() const { return words > 0 ? words : elements; }  // The length that is sharded.
};

}  // namespace shardfit
