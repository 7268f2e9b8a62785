// From the words of a packed group (shard/formats.h) to its elements.
#pragma once

#include "device/tensor.h"
#include "shard/groups.h"

namespace shardfit {

// Fills the segments of `whole`, which is flat and on the device of `words`. The gaps stay as they are.
void unpack_group(const Tensor& whole, const Tensor& words, const Group& group);

// The elements of a group that lies_as() that type.
Tensor view_group(const Tensor& words, const Group& group, DType type);

}  // namespace shardfit
