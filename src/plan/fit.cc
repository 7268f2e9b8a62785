#include "plan/fit.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "plan/timing.h"

namespace shardfit {
namespace {

// The offloaded share of the state may jump by one part in this many.
constexpr int64_t kJumpParts = 200;

// The host's update runs beside the next forward, which the time model leaves out. So streaming must be clearly faster.
constexpr double kStreamingMargin = 1.1;

struct StateArray {
  Spread RankPlacement::*spread;
  Bytes each;
};

// In the order in which they spill.
std::array<StateArray, 5> state_arrays(const Placement& placement) {
  return {{{&RankPlacement::moments, kFloatSize * 2},
           {&RankPlacement::gradients, size_of(placement.gradient)},
           {&RankPlacement::masters, kFloatSize},
           {&RankPlacement::replica, size_of(placement.compute)},
           {&RankPlacement::frozen, size_of(placement.frozen)}}};
}

// Moves at least `size` bytes of state one tier down from `tier`, in whole blocks, or all that is there.
// Returns whether anything moved.
bool spill(const Placement& placement, RankPlacement& rank, Tier tier, Bytes size) {
  const RankPlacement before = rank;
  for (const auto& [member, each] : state_arrays(placement)) {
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

bool spill_evenly(const Placement& placement, RankPlacement& rank, Bytes size) {
  const StateBytes state = state_bytes(placement, rank);
  if (state.offloaded == state.all) return false;
  const double share = static_cast<double>(size.count) / (state.all - state.offloaded).count;
  for (const StateArray& array : state_arrays(placement)) {
    Spread& spread = rank.*array.spread;
    const int64_t elements = part_of(spread.device, share);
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
  if (holds(most)) return most;
  int64_t good = 0;
  for (int64_t bad = most; bad - good > 1;) {
    const int64_t middle = (good + bad) / 2;
    (holds(middle) ? good : bad) = middle;
  }
  return good;
}

}  // namespace

StateBytes state_bytes(const Placement& placement, const RankPlacement& rank) {
  StateBytes bytes;
  for (const auto& [member, each] : state_arrays(placement)) {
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
  rank.moments.device = placement_.moment_elements(all);
  rank.frozen.device = placement_.frozen_elements(inputs_.layout.frozen.elements);
  return rank;
}

RankPlacement RankFitter::fit_device(SpillOrder order, bool gradual) const {
  RankPlacement rank = resident();
  if (const Bytes over = excess(rank); over.count > 0) {
    rank.host_inputs = backward_layers(inputs_.layout);
    if (excess(rank) >= over) rank.host_inputs = 0;  // Too few layers to pay for their ring.
    rank = offload_excess(rank, order);
    if (excess(rank).count > 0) return rank;
    if (gradual) rank = choose_updater(rank, order);
    if (gradual && order == SpillOrder::kMomentsFirst && rank.moments.offloaded()) rank = anticipate_ring(rank);
  }
  use_leftover(rank);
  return rank;
}

// Weights or gradients that leave the device may need a ring there, which makes a new excess.
RankPlacement RankFitter::offload_excess(RankPlacement rank, SpillOrder order) const {
  for (Bytes over = excess(rank); over.count > 0; over = excess(rank)) {
    const bool moved = order == SpillOrder::kEvenly ? spill_evenly(placement_, rank, over)
                                                    : spill(placement_, rank, Tier::kDevice, over);
    if (!moved) break;
  }
  return rank;
}

// Streaming the offloaded state through the device costs a ring there, and so a little more offload.
RankPlacement RankFitter::choose_updater(const RankPlacement& on_host, SpillOrder order) const {
  RankPlacement streamed = on_host;
  streamed.streamed_update = true;
  const double limit = update_seconds(inputs_, placement_, on_host) / kStreamingMargin;
  if (update_seconds(inputs_, placement_, streamed) >= limit) return on_host;
  streamed = offload_excess(streamed, order);
  return excess(streamed).count <= 0 && update_seconds(inputs_, placement_, streamed) < limit ? streamed : on_host;
}

// The first block of an array to leave can cost a whole ring, which in a small model is several percent of the state.
// So as that point comes near, room for the ring is made in advance: half a byte for each byte of shortfall.
RankPlacement RankFitter::anticipate_ring(const RankPlacement& rank) const {
  const Bytes now = need(rank, Tier::kDevice);
  const Bytes jump = state_bytes(placement_, rank).all / kJumpParts;
  Bytes distance;  // The state that leaves before this array does.
  for (const auto& [member, each] : state_arrays(placement_)) {
    const Spread& spread = rank.*member;
    if (spread.device > 0 && !spread.offloaded()) {
      RankPlacement there = rank;
      spill(placement_, there, Tier::kDevice, distance + each);
      const Bytes room = need(there, Tier::kDevice) - (now - distance) - jump;
      if (const Bytes early = std::min(room, room - (distance - room) / 2); early.count > 0) {
        RankPlacement eased = rank;
        spill(placement_, eased, Tier::kDevice, early);
        eased = offload_excess(eased, SpillOrder::kMomentsFirst);
        return excess(eased).count > 0 ? rank : eased;
      }
    }
    distance += each * spread.device;
  }
  return rank;
}

// Logits come before layers: a byte of them saves a little more arithmetic.
void RankFitter::use_leftover(RankPlacement& rank) const {
  const auto adjust = [&](int64_t RankPlacement::*field, int64_t direction, int64_t most) {
    const int64_t start = rank.*field;
    const auto fits_after = [&](int64_t steps) {
      RankPlacement trial = rank;
      trial.*field = start + direction * steps;
      return excess(trial).count <= 0;
    };
    rank.*field = start + direction * last_that(most, fits_after);
  };
  adjust(&RankPlacement::host_inputs, -1, rank.host_inputs);
  adjust(&RankPlacement::kept_tiles, 1, inputs_.layout.output_tiles);
  adjust(&RankPlacement::kept_layers, 1, backward_layers(inputs_.layout) - rank.offloaded_inputs());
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
  RankPlacement rank = resident();
  demote(rank.moments, zero.optimizer_ratio, zero.optimizer_tier);
  if (placement_.stage >= 2) demote(rank.gradients, zero.optimizer_ratio, zero.optimizer_tier);
  // In fp32 stages 0 to 2 the masters are the weights, which offload_optimizer leaves alone.
  if (placement_.stage == 3 || placement_.has_replica())
    demote(rank.masters, zero.optimizer_ratio, zero.optimizer_tier);
  if (placement_.stage == 3) {
    demote(rank.masters, 1, zero.parameter_tier);
    demote(rank.frozen, 1, zero.parameter_tier);
  }
  if (!job.resources.recompute) {
    rank.kept_layers = inputs_.spec.layers - inputs_.layout.first_backward_layer;
    rank.kept_tiles = inputs_.layout.output_tiles;
  }
  return rank;
}

}  // namespace shardfit
