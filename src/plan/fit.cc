#include "plan/fit.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "plan/group_formats.h"
#include "plan/timing.h"

namespace shardfit {
namespace {

// The offloaded share of the state may jump by one part in this many.
constexpr int64_t kJumpParts = 200;

struct StateArray {
  Spread RankPlacement::*spread;
  Bytes each;
  double Eagerness::*eagerness;
};

// In the order in which they spill: what the sweeps do not need comes first.
std::array<StateArray, 6> state_arrays(const Placement& placement) {
  const StateArray gradients{&RankPlacement::gradients, size_of(placement.gradient), &Eagerness::gradients};
  const StateArray masters{&RankPlacement::masters, kFloatSize, &Eagerness::masters};
  return {{{&RankPlacement::moments, kFloatSize * 2, &Eagerness::moments},
           {&RankPlacement::narrow_moments, kMomentCodes, &Eagerness::moments},
           placement.has_replica() ? masters : gradients,
           placement.has_replica() ? gradients : masters,
           {&RankPlacement::replica, size_of(placement.compute), &Eagerness::weights},
           {&RankPlacement::frozen, size_of(placement.frozen), &Eagerness::weights}}};
}

// Moves at least `size` bytes of state one tier down from `tier`, in whole blocks, or all that is there.
// Returns whether anything moved.
bool spill(const Placement& placement, RankPlacement& rank, Tier tier, Bytes size) {
  const RankPlacement before = rank;
  for (const auto& [member, each, eagerness] : state_arrays(placement)) {
    if (size.count <= 0) break;
    Spread& spread = rank.*member;
    int64_t& from = tier == Tier::kDevice ? spread.device : spread.host;
    int64_t& to = tier == Tier::kDevice ? spread.host : spread.disk;
    const int64_t elements = std::min(from, round_up(ceil_div(size.count, each.count), kBlockElements));
    from -= elements;
    to += elements;
    size -= each * elements;
  }
  return rank != before;
}

// At least `share` of `elements`, in whole blocks.
int64_t part_of(int64_t elements, double share) {
  return std::min(elements, round_up(std::ceil(elements * std::clamp(share, 0.0, 1.0)), kBlockElements));
}

// Moves up to `size` bytes off the device, from each array as eagerly as `tactics` say. Returns whether anything moved.
bool spill_eagerly(const Placement& placement, RankPlacement& rank, const Tactics& tactics, Bytes size) {
  double eager_bytes = 0;
  for (const auto& [member, each, eagerness] : state_arrays(placement)) {
    const Spread& spread = rank.*member;
    if (spread.device > 0) eager_bytes += tactics.eagerness.*eagerness * (each * spread.total()).count;
  }
  if (eager_bytes == 0) return false;
  for (const auto& [member, each, eagerness] : state_arrays(placement)) {
    Spread& spread = rank.*member;
    const double share = tactics.eagerness.*eagerness * size.count / eager_bytes;
    const int64_t elements = std::min(spread.device, part_of(spread.total(), share));
    spread.device -= elements;
    spread.host += elements;
  }
  return true;
}

// Puts the last `share` of the array on `tier`, unless it is on a slower one already.
void demote(Spread& spread, double share, Tier tier) {
  if (tier == Tier::kDevice) return;
  const int64_t all = spread.total();
  const int64_t elements = part_of(all, share);
  spread.device = std::min(spread.device, all - elements);
  if (tier == Tier::kDisk) spread.disk = std::max(spread.disk, elements);
  spread.host = all - spread.device - spread.disk;
}

// The last value in [0, most] that `holds`, which is true for 0 and never true again once it has been false.
template <class Predicate>
int64_t last_that(int64_t most, const Predicate& holds) {
  if (most == 0 || holds(most)) return most;
  if (most == 1 || !holds(1)) return 0;
  int64_t good = 1;
  for (int64_t bad = most; bad - good > 1;) {
    const int64_t middle = (good + bad) / 2;
    (holds(middle) ? good : bad) = middle;
  }
  return good;
}

}  // namespace

StateBytes state_bytes(const Placement& placement, const RankPlacement& rank) {
  StateBytes bytes;
  for (const auto& [member, each, eagerness] : state_arrays(placement)) {
    const Spread& spread = rank.*member;
    bytes.all += each * spread.total();
    bytes.offloaded += each * (spread.host + spread.disk);
  }
  return bytes;
}

Bytes RankFitter::need(const RankPlacement& rank, Tier tier) const {
  return total(list_buffers(inputs_, placement_, rank), tier);
}

Bytes RankFitter::excess(const RankPlacement& rank) const {
  return need(rank, Tier::kDevice) - inputs_.hardware.budget;
}

RankPlacement RankFitter::resident() const {
  const int64_t all = inputs_.layout.trained.elements;
  RankPlacement rank;
  rank.masters.device = placement_.master_elements(all);
  rank.replica.device = placement_.replica_elements(all);
  rank.gradients.device = placement_.gradient_elements(all);
  const MomentCounts moments = moment_lengths(inputs_.layout.trained, placement_.shards());
  rank.moments.device = moments.wide;
  rank.narrow_moments.device = moments.narrow;
  rank.frozen.device = placement_.frozen_elements(inputs_.layout.frozen.stored);
  return rank;
}

RankPlacement RankFitter::unlimited() const {
  RankPlacement rank = resident();
  rank.kept_layers = backward_layers(inputs_.layout);
  rank.kept_tiles = inputs_.layout.output_tiles;
  return rank;
}

RankPlacement RankFitter::fit_device(const Tactics& tactics, bool must_stream) const {
  RankPlacement rank = unlimited();
  if (excess(rank).count <= 0) return rank;

  rank = keeping_what_can_be(tactics);
  if (excess(rank).count > 0) {
    rank = offload_excess(rank, tactics);
    if (excess(rank).count > 0) return rank;
    rank = choose_updater(rank, tactics, must_stream);
    if (excess(rank).count > 0) return rank;
    if (tactics.gradual && rank.moments_offloaded()) rank = anticipate_ring(rank);
  }
  use_leftover(rank, tactics);
  return rank;
}

// All state on the device, and as few layer inputs as `tactics` allow.
RankPlacement RankFitter::keeping(const Tactics& tactics, int64_t layers, int64_t tiles) const {
  RankPlacement rank = resident();
  rank.kept_layers = layers;
  rank.kept_tiles = tiles;
  rank.host_inputs = std::llround((1 - tactics.device_inputs) * (backward_layers(inputs_.layout) - layers));
  if (rank.host_inputs <= kInputRingSlots) rank.host_inputs = 0;  // Too few to pay for their ring.
  return rank;
}

RankPlacement RankFitter::keeping_what_can_be(const Tactics& tactics) const {
  const auto can_be = [&](int64_t layers, int64_t tiles) {
    RankPlacement bare = keeping(tactics, layers, tiles);
    spill(placement_, bare, Tier::kDevice, state_bytes(placement_, bare).all);
    bare.streamed_update = true;
    return excess(bare).count <= 0;
  };
  const int64_t layers = last_that(std::llround(tactics.kept_layers * backward_layers(inputs_.layout)),
                                   [&](int64_t count) { return can_be(count, 0); });
  const int64_t tiles = last_that(std::llround(tactics.kept_tiles * inputs_.layout.output_tiles),
                                  [&](int64_t count) { return can_be(layers, count); });
  return keeping(tactics, layers, tiles);
}

// Weights or gradients that leave the device may need a ring there, which makes a new excess.
RankPlacement RankFitter::offload_excess(RankPlacement rank, const Tactics& tactics) const {
  for (Bytes over = excess(rank); over.count > 0; over = excess(rank)) {
    if (!spill_eagerly(placement_, rank, tactics, over) && !spill(placement_, rank, Tier::kDevice, over)) break;
  }
  return rank;
}

// Streaming the offloaded state through the device costs a ring there, and so a little more offload.
RankPlacement RankFitter::choose_updater(const RankPlacement& on_host, const Tactics& tactics, bool must_stream) const {
  if (!on_host.moments_offloaded() && !on_host.masters.offloaded() && !on_host.gradients.offloaded()) return on_host;
  RankPlacement streamed = on_host;
  streamed.streamed_update = true;
  if (must_stream) return offload_excess(streamed, tactics);
  if (!tactics.may_stream) return on_host;
  const double limit = update_seconds(inputs_, placement_, on_host);
  if (update_seconds(inputs_, placement_, streamed) >= limit) return on_host;
  streamed = offload_excess(streamed, tactics);
  return excess(streamed).count <= 0 && update_seconds(inputs_, placement_, streamed) < limit ? streamed : on_host;
}

// The first block of an array to leave can cost a whole ring, which in a small model is several percent of the state.
// So as that point comes near, room for the ring is made in advance: half a byte for each byte of shortfall.
RankPlacement RankFitter::anticipate_ring(const RankPlacement& rank) const {
  const auto without_reserves = [&](const RankPlacement& some) {
    const std::vector<Buffer> buffers = list_buffers(inputs_, placement_, some);
    return total(buffers, Tier::kDevice) - total(buffers, Tier::kDevice, Category::kReserve);
  };
  const Bytes now = without_reserves(rank);
  const Bytes jump = state_bytes(placement_, rank).all / kJumpParts;
  Bytes distance;  // The state that leaves before this array does.
  for (const auto& [member, each, eagerness] : state_arrays(placement_)) {
    const Spread& spread = rank.*member;
    if (spread.device > 0 && !spread.offloaded()) {
      RankPlacement there = rank;
      spill(placement_, there, Tier::kDevice, distance + each);
      const Bytes room = without_reserves(there) - (now - distance) - jump;
      if (const Bytes early = std::min(room, room - (distance - room) / 2); early.count > 0) {
        RankPlacement eased = rank;
        spill(placement_, eased, Tier::kDevice, early);
        eased = offload_excess(eased, {});
        return excess(eased).count > 0 ? rank : eased;
      }
    }
    distance += each * spread.device;
  }
  return rank;
}

// Logits come before layers: a byte of them saves about as much arithmetic, and they come in smaller pieces.
void RankFitter::use_leftover(RankPlacement& rank, const Tactics& tactics) const {
  const int64_t layers = backward_layers(inputs_.layout);
  const auto adjust = [&](int64_t RankPlacement::*field, int64_t direction, int64_t most) {
    const auto after = [&](int64_t steps) {
      RankPlacement trial = rank;
      trial.*field += direction * steps;
      trial.host_inputs = std::min(trial.host_inputs, layers - trial.kept_layers);
      return trial;
    };
    rank = after(last_that(most, [&](int64_t steps) { return excess(after(steps)).count <= 0; }));
  };
  if (!tactics.activations_before_inputs) adjust(&RankPlacement::host_inputs, -1, rank.host_inputs);
  adjust(&RankPlacement::kept_tiles, 1, inputs_.layout.output_tiles - rank.kept_tiles);
  adjust(&RankPlacement::kept_layers, 1, layers - rank.kept_layers);
  adjust(&RankPlacement::host_inputs, -1, rank.host_inputs);
}

RankPlacement RankFitter::fit_host(RankPlacement rank, Bytes limit) const {
  for (Bytes over; (over = need(rank, Tier::kHost) - limit).count > 0;) {
    if (spill(placement_, rank, Tier::kHost, over)) continue;
    const auto with_on_host = [&](int64_t inputs) {
      RankPlacement trial = rank;
      trial.host_inputs = inputs;
      trial.disk_inputs = rank.offloaded_inputs() - inputs;
      return trial;
    };
    return with_on_host(
        last_that(rank.host_inputs, [&](int64_t inputs) { return need(with_on_host(inputs), Tier::kHost) <= limit; }));
  }
  return rank;
}

RankPlacement RankFitter::literal(const Job& job) const {
  const ZeroSettings& zero = job.zero;
  RankPlacement rank = job.resources.recompute ? resident() : unlimited();
  demote(rank.moments, zero.optimizer_ratio, zero.optimizer_tier);
  demote(rank.narrow_moments, zero.optimizer_ratio, zero.optimizer_tier);
  if (placement_.stage >= 2) demote(rank.gradients, zero.optimizer_ratio, zero.optimizer_tier);
  // In fp32 stages 0 to 2 the masters are the weights, which offload_optimizer leaves alone.
  if (placement_.stage == 3 || placement_.has_replica())
    demote(rank.masters, zero.optimizer_ratio, zero.optimizer_tier);
  if (placement_.stage == 3) {
    demote(rank.masters, 1, zero.parameter_tier);
    demote(rank.frozen, 1, zero.parameter_tier);
  }
  return rank;
}

}  // namespace shardfit
