#include "plan/timing.h"

#include <algorithm>

#include "plan/tower.h"

namespace shardfit {
namespace {

constexpr double kFloat = 4;

// Measured on an AMD EPYC with AVX2: what one core adds to an element's update by looking up its 8-bit moments' codes.
constexpr double kCoreSecondsPerNarrowElement = 2e-9;

// NOT MEASURED: rules of thumb.
constexpr double kExposedShare = 0.1;         // Of the work that runs beside the longest, since overlap is never whole.
constexpr double kGpuSecondsPerLayer = 2e-4;  // To launch the kernels of one layer, for one pass.
constexpr double kSecondsPerHop = 2e-6;       // What each rank adds to a collective whose ring spans nodes.
constexpr double kSecondsPerChunk = 1e-4;     // To queue the copies and the kernel for a chunk of a streamed update.
constexpr double kGroupedProductRate = 0.6;   // Of cuBLAS's, for our kernels on a GPU.
// The host's update runs beside the GPU's next forward, so only this much of it counts.
constexpr double kExposedHostUpdate = 0.9;

constexpr double kBackwardShare = 2.0 / 3;  // Of a sweep.

// The seconds for which a phase of the step keeps each part of the machine busy.
struct Busy {
  double device = 0;
  double collectives = 0;
  double copies = 0;  // Between device and host.
  double host = 0;    // The host's cores.
  double disk = 0;

  friend Busy operator+(const Busy& a, const Busy& b) {
    return {a.device + b.device, a.collectives + b.collectives, a.copies + b.copies, a.host + b.host, a.disk + b.disk};
  }

  friend Busy operator*(const Busy& a, double times) {
    return {a.device * times, a.collectives * times, a.copies * times, a.host * times, a.disk * times};
  }

  // On a CPU the same cores do all but wait for the disk.
  double elapsed(DeviceKind kind) const {
    const double cores = device + collectives + copies + host;
    const double longest =
        std::max(disk, kind == DeviceKind::kCpu ? cores : std::max({device, collectives, copies, host}));
    return longest + kExposedShare * (cores + disk - longest);
  }
};

// Ranks that exchange with each other.
struct Ring {
  int ranks = 1;
  double rate = 0;     // Bytes a second that each sends.
  double latency = 0;  // Seconds, for each collective.
};

// The ranks of a shard group, which are consecutive.
Ring ring_of_shards(const Rates& rates, const Placement& placement, int node_ranks) {
  const int ranks = placement.shard_ranks();
  if (node_ranks % ranks == 0) return {ranks, rates.link, rates.collective_seconds};
  return {ranks, rates.network, rates.collective_seconds + (ranks - 1) * kSecondsPerHop};
}

// One rank of each shard group. All ranks of a node are in such rings at once, so none can lend its adapter.
Ring ring_of_replicas(const Rates& rates, const Placement& placement, int node_ranks) {
  const int ranks = placement.replicas;
  if (node_ranks == placement.ranks) return {ranks, rates.link, rates.collective_seconds};
  return {ranks, rates.network_share, rates.collective_seconds + (ranks - 1) * kSecondsPerHop};
}

double offloaded_share(const Spread& spread) {
  return spread.offloaded() ? static_cast<double>(spread.host + spread.disk) / spread.total() : 0;
}

// The backward of a layer of several parts takes the first of them twice: to recompute, and at its end.
double elements_taken_again(const ModelLayout& layout, const GroupSet& set, int Unit::*group) {
  double elements = 0;
  for (int64_t layer = layout.first_backward_layer; layer < std::ssize(layout.layers); ++layer) {
    const std::vector<Unit>& units = layout.layers[layer].units;
    if (units.size() > 1 && units[0].*group >= 0) elements += static_cast<double>(set.groups[units[0].*group].elements);
  }
  return elements;
}

class TimeModel {
 public:
  TimeModel(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank, int node_ranks)
      : inputs_(inputs),
        placement_(placement),
        rank_(rank),
        shards_(ring_of_shards(rates_, placement, node_ranks)),
        replicas_(ring_of_replicas(rates_, placement, node_ranks)),
        shares_memory_(inputs.kind == DeviceKind::kCpu && node_ranks == placement.ranks) {}

  StepEstimate step(const Demand& demand, const StepShape& shape) {
    const Busy swept = sweeps(demand, shape);
    const Busy reduced{.collectives = reduction_of_step()};
    const Busy gathered{.collectives = gather_of_step()};
    const Busy updated = update();
    const Busy all = swept + reduced + gathered + updated;
    const double last_backward = kBackwardShare / shape.sweeps;
    return {.seconds = (swept * (1 - last_backward)).elapsed(inputs_.kind) +
                       (swept * last_backward + reduced).elapsed(inputs_.kind) + updated.elapsed(inputs_.kind) +
                       gathered.collectives,
            .arithmetic_seconds = all.device,
            .collective_seconds = all.collectives,
            .collective_bytes = sent_,
            .copied_bytes = all.copies * rates_.host_copy,
            .disk_bytes = all.disk * rates_.disk,
            .tokens = demand.tokens};
  }

  Busy sweeps(const Demand& demand, const StepShape& shape) {
    Busy busy;
    busy.device = arithmetic(demand, shape) + more_for_tower(demand, shape);

    // In each sweep a layer or a head tile is used twice and an embedding tile once. Tied tiles serve as both.
    const double matrix = static_cast<double>(spec_.vocabulary * spec_.hidden);
    const bool tied = spec_.has_output && !spec_.head;
    const bool matrix_trained = layout_.tiles[0].embedding.is_trained();
    const auto uses = [&](double elements, bool has_matrix) {
      return (shape.sweeps + replays(demand, shape) / 2) * (2 * elements + (!has_matrix ? 0 : tied ? matrix : -matrix));
    };
    const double used = uses(all_, matrix_trained) + shape.sweeps * trained_again_;
    const double used_frozen = uses(frozen_, !matrix_trained) + shape.sweeps * frozen_again_;
    const double reduced = shape.sweeps * (all_ + (tied && matrix_trained ? matrix : 0));
    const double groups = shape.sweeps * std::ssize(layout_.trained.groups);
    // CPU ranks of one node read each other's weights where they lie.
    const bool masters_shared = shares_memory_ && placement_.compute == DType::kFloat32 && !rank_.masters.offloaded();
    const bool frozen_shared = shares_memory_ && !rank_.frozen.offloaded();
    if (placement_.stage == 3 && !masters_shared) busy.collectives += collective(shards_, used * element_, 2 * groups);
    const double stored = size_of(placement_.frozen).count;
    const double packed = placement_.packed ? stored * layout_.frozen.stored / frozen_ : 0;  // Bytes an element.
    if (placement_.stage == 3 && !frozen_shared) {
      busy.collectives += collective(shards_, used_frozen * (placement_.packed ? packed : element_),
                                     2 * shape.sweeps * std::ssize(layout_.frozen.groups));
    }
    if (placement_.stage >= 2) busy.collectives += collective(shards_, reduced * kFloat, groups);

    // Masters are cast or copied into the weight ring, and reduced gradients are added into their shards.
    if (placement_.stage == 3 && (placement_.compute != DType::kFloat32 || (shards_.ranks > 1 && !masters_shared))) {
      busy.device += used / shards_.ranks * (kFloat + element_) / rates_.memory;
    }
    const int frozen_parts = frozen_shared ? 1 : placement_.frozen_shards();
    if (placement_.packed) {
      busy.device += used_frozen * (packed + element_) / rates_.memory;
    } else if (frozen_parts > 1 || placement_.frozen != placement_.compute) {
      busy.device += used_frozen / frozen_parts * (stored + element_) / rates_.memory;
    }
    if (!placement_.whole_gradients() || placement_.gradient != DType::kFloat32) {
      busy.device += reduced / shards_.ranks * (kFloat + 2 * gradient_) / rates_.memory;
    }

    const auto fetch = [&](int64_t host, int64_t disk, double bytes_each) {
      if (host + disk == 0) return;
      busy.copies += (host + disk) * bytes_each / rates_.host_copy;
      busy.disk += disk * bytes_each / rates_.disk;
    };
    const Spread& weights = placement_.has_replica() ? rank_.replica : rank_.masters;
    fetch(weights.host, weights.disk, used / all_ * (placement_.has_replica() ? element_ : kFloat));
    fetch(rank_.frozen.host, rank_.frozen.disk, used_frozen / frozen_ * stored);
    // The first gradient is only written. Later ones are added to it.
    fetch(rank_.gradients.host, rank_.gradients.disk, (2 * reduced / all_ - 1) * gradient_);
    fetch(rank_.host_inputs, rank_.disk_inputs, 2 * demand.tokens * spec_.hidden * element_);
    if (layout_.tower) {
      const RankPlacement tower = tower_placement(layout_, rank_);
      fetch(tower.host_inputs, tower.disk_inputs, 2 * demand.patches * spec_.tower->stack.hidden * element_);
    }
    return busy;
  }

  // What runs once a step, beside the last backward: the reduction of stages 0 and 1, and that across the replicas.
  double reduction_of_step() {
    const double groups = std::ssize(layout_.trained.groups);
    double seconds = collective(replicas_, 2 * all_ / shards_.ranks * kFloat, 2 * groups);
    if (placement_.stage == 0) seconds += collective(shards_, 2 * all_ * kFloat, 2 * groups);
    if (placement_.stage == 1) seconds += collective(shards_, all_ * kFloat, groups);
    return seconds;
  }

  // After the update, in stages 1 and 2.
  double gather_of_step() {
    if (placement_.stage == 0 || placement_.stage == 3) return 0;
    return collective(shards_, all_ * element_, std::ssize(layout_.trained.groups));
  }

  // The host's cores update every block that has any part off the device. Its other parts are copied there and back.
  // In a streamed update the device does, and the parts that are off it make the journey.
  Busy update() const {
    const double masters = offloaded_share(rank_.masters);
    const double gradients = offloaded_share(rank_.gradients);
    const Spread& wide = rank_.moments;
    const Spread& narrow = rank_.narrow_moments;
    const double elements = wide.total() + narrow.total();
    const double moments =
        offloaded_share({wide.device + narrow.device, wide.host + narrow.host, wide.disk + narrow.disk});
    // The bytes of moments that are read and written for each element, and for each of those that are offloaded.
    const auto both_ways = [](int64_t wides, int64_t narrows) {
      return narrows == 0 ? 4 * kFloat : (4 * kFloat * wides + 2.0 * kMomentCodes.count * narrows) / (wides + narrows);
    };
    const double moment_bytes = both_ways(wide.total(), narrow.total());
    const double offloaded_bytes = both_ways(wide.host + wide.disk, narrow.host + narrow.disk);
    const double on_host = std::max({masters, gradients, moments});
    const double replica = placement_.has_replica() ? element_ : 0;
    // Master and moments are read and written. The gradient is read for its norm, and again here.
    const double on_cores = 6 * kFloat + 2 * gradient_ + replica;
    const double touched = inputs_.kind == DeviceKind::kCpu ? on_cores : on_cores - 4 * kFloat + moment_bytes;
    // Cores lose time with 8-bit moments.
    const double lookups = narrow.total() * kCoreSecondsPerNarrowElement / inputs_.hardware.threads;
    const double device_lookups = inputs_.kind == DeviceKind::kCpu ? lookups : 0;
    const double copied = (on_host - masters) * 2 * kFloat + (on_host - moments) * moment_bytes +
                          (on_host - gradients) * gradient_ + on_host * replica;
    const double stored = (rank_.masters.disk + 2 * wide.disk) * 2 * kFloat + 2.0 * kMomentCodes.count * narrow.disk +
                          rank_.gradients.disk * 2 * gradient_ + rank_.replica.disk * element_;
    // What the other ranks have updated is gathered on the device, and so is a replica's own part.
    const Spread& weights = placement_.has_replica() ? rank_.replica : rank_.masters;
    const bool gathered = placement_.has_replica() || (placement_.stage < 3 && placement_.shards() > 1);
    const double returned = gathered ? (weights.host + weights.disk) * element_ : 0;
    if (rank_.streamed_update) {
      const double streamed = masters * (2 * kFloat + replica) + moments * offloaded_bytes + gradients * gradient_;
      const double chunks = elements * on_host / streamed_chunk(inputs_.kind, rank_);
      return {.device = elements * touched / rates_.memory + device_lookups + chunks * kSecondsPerChunk,
              .copies = (elements * streamed + returned) / rates_.host_copy,
              .disk = stored / rates_.disk};
    }
    const double exposed = inputs_.kind == DeviceKind::kCuda ? kExposedHostUpdate : 1;
    return {.device = (1 - on_host) * (elements * touched / rates_.memory + device_lookups),
            .copies = (elements * copied + returned) / rates_.host_copy,
            .host = exposed * on_host * (elements * on_cores / rates_.host_memory + lookups),
            .disk = stored / rates_.disk};
  }

 private:
  // Sweeps whose forward runs twice, because their rows meet those of other sweeps in one loss.
  double replays(const Demand& demand, const StepShape& shape) const {
    if (layout_.router_loss > 0) return shape.sweeps - 1;
    return demand.vectors.with_gradient > 0 && shape.most_sweeps > demand.batches ? shape.sweeps - 1 : 0;
  }

  double arithmetic(const Demand& demand, const StepShape& shape) const {
    // A layer's forward is a third of its attention and of its other ops, if it has a backward.
    const int64_t backward = backward_layers(layout_);
    const double forwards = backward - rank_.kept_layers + replays(demand, shape) / shape.sweeps * spec_.layers;
    const double recomputed_layers = forwards / spec_.layers;
    const double thirds = spec_.layers + 2.0 * backward;
    const double repeats = 1 + forwards / thirds;
    const double logits =
        layout_.cost.per_target > 0 ? demand.head_flops / layout_.cost.per_target * spec_.vocabulary : 0;
    const double recomputed_tiles = 1 - static_cast<double>(rank_.kept_tiles) / std::ssize(layout_.tiles);
    const double grouped = inputs_.kind == DeviceKind::kCuda ? layout_.stack_flops / layout_.cost.per_token : 0;
    const double slowing = 1 + grouped * (1 / kGroupedProductRate - 1);
    const double products = slowing * (demand.layer_flops - demand.attention_flops + forwards * demand.forward_flops) +
                            demand.head_flops + recomputed_tiles * logits * 2 * spec_.hidden;
    const double streamed = demand.tokens * thirds / 3 * elements_between_products() * repeats + 3 * logits;
    // However short, a pass reads every weight forward and backward, and adds into its fp32 gradient.
    const double each_pass =
        ((all_ + frozen_) * (2 + recomputed_layers) * element_ + all_ * 2 * kFloat) / rates_.memory +
        (inputs_.kind == DeviceKind::kCuda ? spec_.layers * kGpuSecondsPerLayer : 0);
    const bool fp32 = placement_.compute == DType::kFloat32;
    return products / (fp32 ? rates_.fp32_flops : rates_.half_flops) +
           demand.attention_flops * repeats / (fp32 ? rates_.fp32_attention_flops : rates_.half_attention_flops) +
           streamed * element_ / rates_.memory + shape.passes * each_pass;
  }

  // Its products and its attention are in the demand. This is its recomputation, and its other ops.
  double more_for_tower(const Demand& demand, const StepShape& shape) const {
    if (!layout_.tower) return 0;
    const ModelLayout& tower = layout_.tower->stack;
    const int64_t backward = backward_layers(tower);
    const double again = backward - tower_placement(layout_, rank_).kept_layers;
    const double thirds = std::ssize(tower.layers) + 2.0 * backward + again;
    const double rate = placement_.compute == DType::kFloat32 ? rates_.fp32_flops : rates_.half_flops;
    return demand.patches * (again * tower.layers.back().forward_flops / rate +
                             thirds / 3 * tower.streamed * element_ / rates_.memory) +
           (inputs_.kind == DeviceKind::kCuda ? shape.passes * thirds / 3 * kGpuSecondsPerLayer : 0);
  }

  // What a layer's other ops read and write for one token, forward and backward: norms and residuals, the activation,
  // the rotary embedding, and adapters, whose products are so thin that memory bounds them.
  double elements_between_products() const {
    double elements = layout_.streamed;
    for (const LayerLayout::AdapterPlace& adapter : layout_.layers.back().adapters) {
      elements += 4.0 * (spec_.hidden + adapter.outputs);
    }
    return elements;
  }

  // All-gathers or reduce-scatters of `bytes` in all.
  double collective(const Ring& ring, double bytes, double calls) {
    if (ring.ranks == 1) return 0;
    const double sent = bytes * (ring.ranks - 1) / ring.ranks;
    sent_ += sent;
    return sent / ring.rate + calls * ring.latency;
  }

  const BufferInputs& inputs_;
  const Placement& placement_;
  const RankPlacement& rank_;
  const ModelSpec& spec_ = inputs_.spec;
  const Rates& rates_ = inputs_.hardware.rates;
  const Ring shards_;
  const Ring replicas_;
  const bool shares_memory_;
  double sent_ = 0;  // Bytes, in the collectives that were counted so far.
  const ModelLayout& layout_ = inputs_.layout;
  const double all_ = layout_.trained.elements;
  const double frozen_ = layout_.frozen.elements;
  const double trained_again_ = elements_taken_again(layout_, layout_.trained, &Unit::trained);
  const double frozen_again_ = elements_taken_again(layout_, layout_.frozen, &Unit::frozen);
  const double element_ = size_of(placement_.compute).count;
  const double gradient_ = size_of(placement_.gradient).count;
};

}  // namespace

StepEstimate estimate_step(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                           const Demand& demand, const StepShape& shape, int node_ranks) {
  return TimeModel(inputs, placement, rank, node_ranks).step(demand, shape);
}

double update_seconds(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank) {
  return TimeModel(inputs, placement, rank, placement.ranks).update().elapsed(inputs.kind);
}

// Its ring stays within half a percent of the state, which keeps offload gradual.
int64_t streamed_chunk(DeviceKind kind, const RankPlacement& rank) {
  constexpr int64_t kLeastChunks = 600;
  const int64_t most = kind == DeviceKind::kCuda ? int64_t{2} << 20 : int64_t{256} << 10;
  return std::clamp(round_down((rank.moments.total() + rank.narrow_moments.total() / 2) / kLeastChunks, kBlockElements),
                    kBlockElements, most);
}

}  // namespace shardfit
