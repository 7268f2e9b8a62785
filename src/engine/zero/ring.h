// Equal slots of device memory that are used in turn.
//
// Invariant: a slot is refilled only after the event that its last user left in `ready` has fired.
#pragma once

#include <vector>

#include "base/error.h"
#include "device/stream.h"
#include "shard/placement.h"

namespace shardfit {

class Ring {
 public:
  // `buffer` is flat, and empty where the plan needs no ring.
  explicit Ring(const Tensor& buffer) {
    if (buffer.numel() == 0) return;
    for (const Tensor& slot : buffer.chunk(kRingSlots)) slots_.push_back({slot});
  }

  bool exists() const { return !slots_.empty(); }

  Lease& next() {
    SHARDFIT_ASSERT(exists());
    return slots_[turn_++ % slots_.size()];
  }

 private:
  std::vector<Lease> slots_;
  std::size_t turn_ = 0;
};

}  // namespace shardfit
