#include "plan/timing.h"

#include <algorithm>

namespace shardfit {
namespace {

constexpr double kFloat = 4;

// NOT MEASURED: rules of thumb.
constexpr double kExposedShare = 0.1;         // Of the work that runs beside the longest, since overlap is never whole.
constexpr double kGpuSecondsPerLayer = 2e-4;  // To launch the kernels of one layer, for one pass.
constexpr double kSecondsPerCollective = 5e-5;

// The seconds for which a phase of the step keeps each part of the machine busy.
struct Busy {
  double device = 0;
  double collectives = 0;
  double copies = 0;  // Between device and host.
  double host = 0;    // The host's cores.
  double disk = 0;

  // On a CPU the same cores do all but wait for the disk.
  double elapsed(DeviceKind kind) const {
    const double cores = device + collectives + copies + host;
    const double longest =
        std::max(disk, kind == DeviceKind::kCpu ? cores : std::max({device, collectives, copies, host}));
    return longest + kExposedShare * (cores + disk - longest);
  }
};

double offloaded_share(const Spread& spread) {
  return spread.offloaded() ? static_cast<double>(spread.host + spread.disk) / spread.total() : 0;
}

class TimeModel {
 public:
  TimeModel(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank, bool several_nodes)
      : inputs_(inputs), placement_(placement), rank_(rank), link_(several_nodes ? rates_.network : rates_.link) {}

  Busy sweeps(const Demand& demand, const StepShape& shape) const {
    Busy busy;
    busy.device = arithmetic(demand, shape);

    // In each sweep a layer or a head tile is used twice and an embedding tile once. Tied tiles serve as both.
    const double matrix = static_cast<double>(spec_.vocabulary * spec_.hidden);
    const bool tied = spec_.has_output && !spec_.head;
    const bool matrix_trained = layout_.tiles[0].embedding.is_trained();
    const auto uses = [&](double elements, bool has_matrix) {
      return (shape.sweeps + replays(demand, shape) / 2) * (2 * elements + (!has_matrix ? 0 : tied ? matrix : -matrix));
    };
    const double used = uses(all_, matrix_trained);
    const double used_frozen = uses(frozen_, !matrix_trained);
    const double reduced = shape.sweeps * (all_ + (tied && matrix_trained ? matrix : 0));
    const double groups = shape.sweeps * std::ssize(layout_.trained.groups);
    if (placement_.stage == 3) {
      const double frozen_groups = shape.sweeps * std::ssize(layout_.frozen.groups);
      busy.collectives += collective((used + used_frozen) * element_, 2 * (groups + frozen_groups));
    }
    if (placement_.stage >= 2) busy.collectives += collective(reduced * kFloat, groups);

    // Masters are cast or copied into the weight ring, and reduced gradients are added into their shards.
    const bool casts = placement_.stage == 3 && (placement_.ranks > 1 || placement_.compute != DType::kFloat32);
    if (casts) busy.device += used / placement_.ranks * (kFloat + element_) / rates_.memory;
    const double stored = size_of(placement_.frozen).count;
    if (placement_.frozen_shards() > 1 || placement_.frozen != placement_.compute) {
      busy.device += used_frozen / placement_.frozen_shards() * (stored + element_) / rates_.memory;
    }
    if (!placement_.whole_gradients() || placement_.gradient != DType::kFloat32) {
      busy.device += reduced / placement_.ranks * (kFloat + 2 * gradient_) / rates_.memory;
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
    return busy;
  }

  // What waits for the last sweep, or for the update: the reduction of stages 0 and 1, and the gather of 1 and 2.
  double exchange() const {
    const double groups = std::ssize(layout_.trained.groups);
    const double reduce = collective(all_ * kFloat, groups);
    const double gather = collective(all_ * element_, groups);
    switch (placement_.stage) {
      case 0:
        return 2 * reduce;
      case 1:
        return reduce + gather;
      case 2:
        return gather;
      default:
        return 0;
    }
  }

  // The host's cores update every block that has any part off the device. Its other parts are copied there and back.
  Busy update() const {
    const double masters = offloaded_share(rank_.masters);
    const double gradients = offloaded_share(rank_.gradients);
    const double moments = offloaded_share(rank_.moments);
    const double on_host = std::max({masters, gradients, moments});
    const double elements = rank_.moments.total();
    const double replica = placement_.has_replica() ? element_ : 0;
    // Master and moments are read and written. The gradient is read for its norm, and again here.
    const double touched = 6 * kFloat + 2 * gradient_ + replica;
    const double copied = (on_host - masters) * 2 * kFloat + (on_host - moments) * 4 * kFloat +
                          (on_host - gradients) * gradient_ + on_host * replica;
    const double stored = (rank_.masters.disk + 2 * rank_.moments.disk) * 2 * kFloat +
                          rank_.gradients.disk * 2 * gradient_ + rank_.replica.disk * element_;
    return {.device = elements * (1 - on_host) * touched / rates_.memory,
            .copies = elements * copied / rates_.host_copy,
            .host = elements * on_host * touched / rates_.host_memory,
            .disk = stored / rates_.disk};
  }

 private:
  // Sweeps whose forward runs twice, because an embedding loss needs all the vectors of its batch first.
  static double replays(const Demand& demand, const StepShape& shape) {
    return demand.vectors.with_gradient > 0 && shape.most_sweeps > demand.batches ? shape.sweeps - 1 : 0;
  }

  double arithmetic(const Demand& demand, const StepShape& shape) const {
    // The forward is a third of the work.
    const double recomputed_layers =
        static_cast<double>(spec_.layers - layout_.first_backward_layer - rank_.kept_layers) / spec_.layers +
        replays(demand, shape) / shape.sweeps;
    const double recomputed_tiles = 1 - static_cast<double>(rank_.kept_tiles) / std::ssize(layout_.tiles);
    const double flops =
        demand.layer_flops * (1 + recomputed_layers / 3) + demand.head_flops * (1 + recomputed_tiles / 3);
    // However short, a pass reads every weight forward and backward, and adds into its fp32 gradient.
    const double each_pass =
        ((all_ + frozen_) * (2 + recomputed_layers) * element_ + all_ * 2 * kFloat) / rates_.memory +
        (inputs_.kind == DeviceKind::kCuda ? spec_.layers * kGpuSecondsPerLayer : 0);
    return flops / (placement_.compute == DType::kFloat32 ? rates_.fp32_flops : rates_.half_flops) +
           shape.passes * each_pass;
  }

  // All-gathers or reduce-scatters of `bytes` in all.
  double collective(double bytes, double calls) const {
    if (placement_.ranks == 1) return 0;
    return bytes * (placement_.ranks - 1) / placement_.ranks / link_ + calls * kSecondsPerCollective;
  }

  const BufferInputs& inputs_;
  const Placement& placement_;
  const RankPlacement& rank_;
  const ModelSpec& spec_ = inputs_.spec;
  const Rates& rates_ = inputs_.hardware.rates;
  const double link_;
  const ModelLayout& layout_ = inputs_.layout;
  const double all_ = layout_.trained.elements;
  const double frozen_ = layout_.frozen.elements;
  const double element_ = size_of(placement_.compute).count;
  const double gradient_ = size_of(placement_.gradient).count;
};

}  // namespace

double step_seconds(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank,
                    const Demand& demand, const StepShape& shape, bool several_nodes) {
  const TimeModel model(inputs, placement, rank, several_nodes);
  return model.sweeps(demand, shape).elapsed(inputs.kind) + model.exchange() + model.update().elapsed(inputs.kind);
}

}  // namespace shardfit
