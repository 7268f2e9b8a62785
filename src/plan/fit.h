// Fits one rank into its memory, once the ranks have agreed on a Placement. Every size comes from list_buffers.
#pragma once

#include "config/job.h"
#include "plan/buffers.h"
#include "plan/tactics.h"

namespace shardfit {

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

  // The same with nothing recomputed.
  RankPlacement unlimited() const;

  // Moves to the host what exceeds the device's budget, and spends what is left on keeping logits and activations.
  // If even the barest placement under `tactics` exceeds the budget, returns that.
  // With `must_stream`, the host's cores update nothing.
  RankPlacement fit_device(const Tactics& tactics, bool must_stream) const;

  // Moves from the host to disk, moments first and layer inputs last, until the host's need is within `limit` or
  // nothing is left to move.
  RankPlacement fit_host(RankPlacement rank, Bytes limit) const;

  // What the job's files say, whatever the budgets.
  RankPlacement literal(const Job& job) const;

 private:
  Bytes excess(const RankPlacement& rank) const;
  RankPlacement keeping(const Tactics& tactics, int64_t layers, int64_t tiles) const;
  RankPlacement keeping_what_can_be(const Tactics& tactics) const;
  RankPlacement offload_excess(RankPlacement rank, const Tactics& tactics) const;
  RankPlacement choose_updater(const RankPlacement& on_host, const Tactics& tactics, bool must_stream) const;
  RankPlacement anticipate_ring(const RankPlacement& rank) const;
  void use_leftover(RankPlacement& rank, const Tactics& tactics) const;

  BufferInputs inputs_;
  const Placement& placement_;
};

}  // namespace shardfit
