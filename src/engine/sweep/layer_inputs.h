// The residual stream between layers. Input i goes into layer i; the one after the last layer goes to the head.
//
// An offloaded input passes through a ring on the device: it leaves while the next layer runs, and comes back while
// the layer after it runs backward.
//
// The input of a layer without a backward is not saved. Such inputs take turns in a spare slot and in that of the last
// layer's output. Only the compute stream touches those two, so they need no events.
#pragma once

#include <vector>

#include "device/mover.h"
#include "model/context.h"
#include "shard/placement.h"

namespace shardfit {

class LayerInputs {
 public:
  LayerInputs(const ModelContext& context, const RankPlacement& placement, Mover& mover);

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

  bool offloaded(int64_t index) const { return index >= first_saved_ && index < first_saved_ + std::ssize(saved_); }
  Range range_of(int64_t index) const;
  Slot& slot_of(int64_t index) { return ring_[index % std::ssize(ring_)]; }

  Mover& mover_;
  int64_t layers_;
  int64_t first_saved_;
  int64_t hidden_;
  TieredArray stored_;
  int64_t stride_;  // Elements.
  std::vector<Slot> ring_;
  std::vector<Event> saved_;  // For each offloaded input.
  int64_t tokens_ = 0;
};

}  // namespace shardfit
