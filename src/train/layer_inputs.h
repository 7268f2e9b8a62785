// The residual stream between layers. Input i goes into layer i; the one after the last layer goes to the head.
//
// An offloaded input passes through a ring on the device: it leaves while the next layer runs, and comes back while
// the layer after it runs backward.
#pragma once

#include <vector>

#include "device/mover.h"
#include "model/context.h"

namespace shardfit {

class LayerInputs {
 public:
  LayerInputs(const ModelContext& context, Mover& mover);

  void start_sweep(int64_t tokens);

  // [tokens, hidden], to be written once the lease is ready.
  Lease create(int64_t index);
  void save(int64_t index, const Event& written);  // For the backward.

  void prefetch(int64_t index);
  Lease get(int64_t index) const;  // After create() or prefetch().
  void release(int64_t index, const Event& last_use);

 private:
  struct Slot : Lease {
    int64_t holds = -1;
  };

  bool offloaded(int64_t index) const { return index < rank_.offloaded_inputs(); }
  Range range_of(int64_t index) const;
  Slot& slot_of(int64_t index) { return ring_[index % std::ssize(ring_)]; }

  Mover& mover_;
  const RankPlacement& rank_;
  int64_t layers_;
  int64_t hidden_;
  TieredArray stored_;
  int64_t stride_;  // Elements.
  std::vector<Slot> ring_;
  std::vector<Event> saved_;
  int64_t tokens_ = 0;
};

}  // namespace shardfit
