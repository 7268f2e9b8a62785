// Where everything lives during a run. A placement changes memory and speed, and the result by rounding only.
#pragma once

#include <array>

#include "base/dtype.h"
#include "shard/sweep_limits.h"

namespace shardfit {

constexpr Bytes kFloatSize = size_of(DType::kFloat32);

// Two slots let the transfer for one group overlap the arithmetic on its neighbour.
constexpr int64_t kRingSlots = 2;
// State that the device updates for the host is on its way up, or being updated, or on its way down.
constexpr int64_t kUpdateSlots = 3;

// A flat array over the tiers: its first `device` elements, then `host`, then `disk`. Multiples of kBlockElements.
struct Spread {
  int64_t device = 0;
  int64_t host = 0;
  int64_t disk = 0;

  int64_t total() const { return device + host + disk; }
  bool offloaded() const { return host + disk > 0; }
  friend bool operator==(const Spread&, const Spread&) = default;
};

// What all ranks agree on.
//
// The state is four arrays, each a concatenation of groups: whole ones, or this rank's shard of each.
//   masters    fp32. Shards, but whole where they double as the weights that fp32 stages 0 to 2 compute with.
//   replica    The compute type, whole. Only in 16-bit stages 0 to 2; stage 3 casts the masters as it gathers them.
//   gradients  Whole in stages 0 and 1, otherwise shards.
//   moments    Two fp32 arrays that are spread alike. Shards.
//              With 8-bit AdamW most of the elements are in `narrow_moments` instead (shard/formats.h).
// In stage 0 a rank's "shard" is the whole group. Frozen groups have one array instead:
//   frozen     Shards in stage 3, otherwise whole. If the groups are packed, its elements are their words.
//
// The ranks form `replicas` shard groups of consecutive ranks, and each of those holds all of the state. Weights are
// gathered and gradients reduced within a shard group. Once a step, each rank all-reduces its shard of the gradients
// with the ranks that have the same place in the other shard groups.
struct Placement {
  int ranks = 1;  // All of them.
  int stage = 0;
  DType compute = DType::kFloat32;
  DType gradient = DType::kFloat32;  // bf16 only where narrow_gradients_possible().
  SweepLimits limits;
  DType frozen = DType::kFloat32;  // As stored, or the compute type if that has 16 bits.
  int replicas = 1;                // Divides `ranks`. Above 1 only in stages 1 to 3, with shard groups of 2 or more.
  bool packed = false;             // The frozen groups are. `frozen` is then kPackedWord.

  int shard_ranks() const { return ranks / replicas; }  // Of one shard group.
  int shards() const { return stage == 0 ? 1 : shard_ranks(); }
  bool has_replica() const { return stage < 3 && compute != DType::kFloat32; }
  bool whole_masters() const { return shards() == 1 || (stage < 3 && !has_replica()); }
  bool whole_gradients() const { return shards() == 1 || stage == 1; }
  bool narrow_gradients_possible() const { return compute == DType::kBFloat16 && (ranks == 1 || stage >= 2); }

  int frozen_shards() const { return stage == 3 ? shard_ranks() : 1; }
  DType frozen_gathered() const { return packed ? frozen : compute; }

  // The lengths of the arrays, given the elements of all groups.
  int64_t master_elements(int64_t all) const { return whole_masters() ? all : all / shards(); }
  int64_t replica_elements(int64_t all) const { return has_replica() ? all : 0; }
  int64_t gradient_elements(int64_t all) const { return whole_gradients() ? all : all / shards(); }
  int64_t moment_elements(int64_t all) const { return all / shards(); }
  int64_t frozen_elements(int64_t all) const { return all / frozen_shards(); }
};

// What each rank chooses for itself, to suit its memory.
struct RankPlacement {
  Spread masters;
  Spread replica;
  Spread gradients;
  Spread moments;
  Spread frozen;
  Spread narrow_moments;
  int64_t kept_layers = 0;  // The last this many keep their activations. The others are recomputed.
  int64_t kept_tiles = 0;   // The first this many vocabulary tiles keep their logits, likewise.
  // Of the layers that have a backward, the first `disk_inputs` leave their inputs on disk, and the next `host_inputs`
  // on the host.
  int64_t disk_inputs = 0;
  int64_t host_inputs = 0;
  bool streamed_update = false;  // Offloaded state passes through the device to be updated, and not the host's cores.

  std::array<Spread, 6> state() const { return {masters, replica, gradients, moments, frozen, narrow_moments}; }
  bool moments_offloaded() const { return moments.offloaded() || narrow_moments.offloaded(); }
  int64_t offloaded_inputs() const { return disk_inputs + host_inputs; }
  friend bool operator==(const RankPlacement&, const RankPlacement&) = default;
};

}  // namespace shardfit
