// Fits one rank into its memory, once the ranks have agreed on a Placement. Every size comes from list_buffers.
#pragma once

#include "config/job.h"
#include "plan/buffers.h"

namespace shardfit {

enum class SpillOrder {
  kMomentsFirst,  // Then gradients, masters and replica. Moments are not needed before the update.
  kEvenly,        // The same share of every array, which leaves the host's cores the least to update.
};

// The bytes of a rank's weights, gradients and moments.
struct StateBytes {
  Bytes all;
  Bytes offloaded;
};
StateBytes state_bytes(const Placement& placement, const RankPlacement& rank);

// Holds references.
class RankFitter {
 public:
  RankFitter(const BufferInputs& inputs, const Placement& placement) : inputs_(inputs), placement_(placement) {}

  Bytes need(const RankPlacement& rank, Tier tier) const;

  // All state on the device, and everything recomputed.
  RankPlacement resident() const;

  // Moves to the host what exceeds the device's budget: layer inputs, then state. Spends what is left on keeping logits
  // and activations. If even the barest placement exceeds the budget, returns that.
  // With `gradual`, a little more state may leave, so that the offloaded share does not jump as the budget shrinks,
  // or to make room for a streamed update where that is faster.
  RankPlacement fit_device(SpillOrder order, bool gradual) const;

  // Moves from the host to disk, moments first and layer inputs last, until the host's need is within `limit` or
  // nothing is left to move.
  RankPlacement fit_host(RankPlacement rank, Bytes limit) const;

  // What the job's files say, whatever the budgets.
  RankPlacement literal(const Job& job) const;

 private:
  Bytes excess(const RankPlacement& rank) const;
  RankPlacement offload_excess(RankPlacement rank, SpillOrder order) const;
  RankPlacement choose_updater(const RankPlacement& on_host, SpillOrder order) const;
  RankPlacement anticipate_ring(const RankPlacement& rank) const;
  void use_leftover(RankPlacement& rank) const;

  BufferInputs inputs_;
  const Placement& placement_;
};

}  // namespace shardfit
