// Copies between the host's arena and the device.
//
// Invariant: a GPU's driver is given the arena in pieces of kPinnedPiece, counted from its start, and no copy spans
// two. The driver refuses a single registration of 512 GiB, and a copy that leaves the registration in which it starts.
#pragma once

#include "device/tensor.h"

namespace shardfit {

constexpr Bytes kPinnedPiece = gib(1);

// Queues a bare asynchronous copy on the calling thread's stream. One side is a view of the host's arena. Both are
// contiguous, and of one type and size: anything else would make a hidden temporary on a GPU.
void copy_pinned(const Tensor& to, const Tensor& from);

}  // namespace shardfit
