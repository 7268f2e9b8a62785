#include "plan/buffers.h"

#include <algorithm>
#include <array>

#include "base/scratch.h"
#include "plan/reserve.h"
#include "plan/timing.h"

namespace shardfit {
namespace {

constexpr Bytes kIndex{4};
constexpr Bytes kDouble{8};

constexpr Bytes aligned(Bytes size) { return {round_up(size.count, kBufferAlignment)}; }

class Lister {
 public:
  Lister(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank)
      : inputs_(inputs), spec_(inputs.spec), layout_(inputs.layout), placement_(placement), rank_(rank) {}

  std::vector<Buffer> list() && {
    buffers_.reserve(64);
    state();
    communication();
    layers();
    adapters();
    head();
    list_reserves(inputs_, placement_, rank_, buffers_);
    return std::move(buffers_);
  }

 private:
  void add(std::string_view name, Category category, Tier tier, Lifetime lifetime, Bytes size) {
    if (size.count > 0) buffers_.push_back({name, category, tier, lifetime, aligned(size)});
  }

  void activation(std::string_view name, Lifetime lifetime, Bytes size) {
    add(name, Category::kActivations, Tier::kDevice, lifetime, size);
  }

  void spread(std::string_view name, Category category, Lifetime lifetime, const Spread& parts, Bytes each) {
    add(name, category, Tier::kDevice, lifetime, each * parts.device);
    add(name, category, Tier::kHost, lifetime, each * parts.host);
    add(name, category, Tier::kDisk, lifetime, each * parts.disk);
  }

  void state() {
    spread("masters", Category::kWeights, Lifetime::kRun, rank_.masters, kFloatSize);
    spread("replica", Category::kWeights, Lifetime::kRun, rank_.replica, element_);
    spread("frozen", Category::kWeights, Lifetime::kRun, rank_.frozen, size_of(placement_.frozen));
    spread("gradients", Category::kGradients, Lifetime::kStep, rank_.gradients, size_of(placement_.gradient));
    spread("first_moments", Category::kMoments, Lifetime::kRun, rank_.moments, kFloatSize);
    spread("second_moments", Category::kMoments, Lifetime::kRun, rank_.moments, kFloatSize);
    const Spread& narrow = rank_.narrow_moments;
    spread("moment_codes", Category::kMoments, Lifetime::kRun, narrow, kMomentCodes);
    spread("moment_scales", Category::kMoments, Lifetime::kRun,
           {narrow.device / kElementsPerMomentScale, (narrow.host + narrow.disk) / kElementsPerMomentScale},
           kFloatSize);
  }

  void communication() {
    const auto transfer = [&](std::string_view name, Tier tier, Bytes size) {
      add(name, Category::kCommunication, tier, Lifetime::kLayer, size);
    };
    const int64_t group = layout_.trained.largest;

    // A group that lies whole on the device, in the right type, is used where it is. Any other needs a ring slot.
    const bool weights_in_place =
        placement_.has_replica()
            ? !rank_.replica.offloaded()
            : placement_.whole_masters() && placement_.compute == DType::kFloat32 && !rank_.masters.offloaded();
    const bool gradients_in_place =
        placement_.whole_gradients() && placement_.gradient == DType::kFloat32 && !rank_.gradients.offloaded();
    if (!weights_in_place) transfer("weight_ring", Tier::kDevice, element_ * group * kRingSlots);
    const DType gathered = placement_.frozen_gathered();
    if (placement_.frozen_shards() > 1 || placement_.frozen != gathered || rank_.frozen.offloaded()) {
      transfer("frozen_ring", Tier::kDevice, size_of(gathered) * layout_.frozen.largest_stored * kRingSlots);
    }
    if (placement_.packed) transfer("unpacked", Tier::kDevice, element_ * layout_.frozen.largest);
    if (!gradients_in_place) transfer("gradient_ring", Tier::kDevice, kFloatSize * group * kRingSlots);
    if (inputs_.kind == DeviceKind::kCpu && placement_.ranks > 1) {
      transfer("received_shard", Tier::kDevice, kFloatSize * (group / placement_.shard_ranks()));
    }
    if (rank_.streamed_update) {  // A slot holds a chunk of the masters, of both moments and of the gradients.
      transfer("update_ring", Tier::kDevice, kFloatSize * (4 * streamed_chunk(inputs_.kind, rank_)) * kUpdateSlots);
    }

    // Loading and saving pass through the staging slots too. A slot is large enough to reach its link's full rate.
    const bool disk = rank_.disk_inputs > 0 || std::ranges::any_of(rank_.state(), [](Spread s) { return s.disk > 0; });
    const Bytes enough = inputs_.kind == DeviceKind::kCuda ? mib(16) : disk ? mib(4) : mib(1);
    const Bytes slot = std::min(enough, kFloatSize * std::max(group, layout_.frozen.largest));
    transfer("staging", Tier::kHost, slot * kStagingSlots);
    // Offloaded bf16 gradients are rounded and added to on the device, a chunk at a time, and so cross the link as
    // bf16.
    if (placement_.gradient != DType::kFloat32 && rank_.gradients.offloaded()) {
      transfer("gradient_chunks", Tier::kDevice, slot);
    }

    const Bytes sums = kDouble * (kSumsPerRank * placement_.ranks);
    transfer("sums", Tier::kDevice, sums);
    transfer("sums", Tier::kHost, sums + kDouble);
    // Also room to receive them, and the gradient of the scores.
    const Bytes load = kFloatSize * router_sums(layout_, placement_.ranks);
    transfer("router_load", Tier::kDevice, load * 2 + kFloatSize * layout_.experts);
    transfer("router_load", Tier::kHost, load);
  }

  void layers() {
    const SweepLimits& limits = placement_.limits;
    const Bytes input = aligned(element_ * (limits.tokens * spec_.hidden));
    spread("layer_inputs", Category::kActivations, Lifetime::kSweep,
           {layer_input_slots(layout_) - rank_.offloaded_inputs(), rank_.host_inputs, rank_.disk_inputs}, input);
    activation("input_ring", Lifetime::kLayer, input * std::min(rank_.offloaded_inputs(), kInputRingSlots));

    for (const BlockBuffer& buffer : layout_.buffers) {
      if (buffer.use != BufferUse::kSaved) continue;
      const int64_t recomputed = rank_.kept_layers < spec_.layers ? buffer.shared(limits) : 0;
      activation(buffer.name, Lifetime::kSweep,
                 size_of(buffer.element, placement_.compute) * (buffer.kept(rank_.kept_layers, limits) + recomputed));
    }
    for (const BlockBuffer& buffer : layout_.buffers) {
      if (buffer.use != BufferUse::kScratch) continue;
      activation(buffer.name, Lifetime::kPass, size_of(buffer.element, placement_.compute) * buffer.shared(limits));
    }
    activation("rotary_table", Lifetime::kRun,
               kFloatSize * (inputs_.longest_row * 2 * std::ssize(spec_.rotary.frequencies) * spec_.rotary_tables()));

    // Also two for each target, and the bounds of passes and of rows, which may fork. The host fills one copy while the
    // other is uploaded.
    const Bytes indices = aligned(kIndex * (kIndicesPerToken * limits.tokens + 2 * limits.targets + 3 * limits.rows));
    activation("indices", Lifetime::kSweep, indices);
    add("indices", Category::kActivations, Tier::kHost, Lifetime::kSweep, indices * kRingSlots);
  }

  void adapters() {
    const int64_t tile = placement_.limits.tile();
    activation("adapter_narrow", Lifetime::kPass, element_ * (tile * layout_.largest_rank));
    if (layout_.adapter_dropout > 0)
      activation("adapter_dropped", Lifetime::kPass, element_ * (tile * layout_.widest_input));
  }

  void head() {
    const int64_t targets = placement_.limits.targets;
    activation("head_input", Lifetime::kSweep, element_ * (targets * spec_.hidden));
    activation("head_normed", Lifetime::kSweep, element_ * (targets * spec_.hidden));
    activation("head_gradient", Lifetime::kSweep, kFloatSize * (targets * spec_.hidden));
    if (!spec_.has_output && !spec_.score) {
      const Bytes vector = kFloatSize * spec_.hidden;
      add("vectors", Category::kCommunication, Tier::kDevice, Lifetime::kSweep, vector * targets * placement_.ranks);
      add("vectors", Category::kActivations, Tier::kHost, Lifetime::kStep, vector * inputs_.vectors.all);
      add("vector_gradients", Category::kActivations, Tier::kHost, Lifetime::kStep,
          vector * inputs_.vectors.with_gradient);
      return;
    }
    activation("target_sums", Lifetime::kSweep, kFloatSize * (kSumsPerTarget * targets));
    add("target_sums", Category::kActivations, Tier::kHost, Lifetime::kSweep, kFloatSize * (kSumsPerTarget * targets));
    const int64_t chunk = rank_.kept_tiles < layout_.output_tiles ? std::min(targets, placement_.limits.tile()) : 0;
    activation("logits", Lifetime::kSweep, element_ * ((rank_.kept_tiles * targets + chunk) * layout_.tiles[0].ids));
  }

  const BufferInputs& inputs_;
  const ModelSpec& spec_;
  const ModelLayout& layout_;
  const Placement& placement_;
  const RankPlacement& rank_;
  const Bytes element_ = size_of(placement_.compute);
  std::vector<Buffer> buffers_;
};

}  // namespace

std::string_view name_of(Category category) {
  constexpr std::array kNames = {"weights", "gradients", "moments", "activations", "communication", "reserve"};
  return kNames.at(static_cast<int>(category));
}

std::string_view name_of(Lifetime lifetime) {
  constexpr std::array kNames = {"run", "step", "sweep", "layer", "pass"};
  return kNames.at(static_cast<int>(lifetime));
}

std::vector<Buffer> list_buffers(const BufferInputs& inputs, const Placement& placement, const RankPlacement& rank) {
  return Lister(inputs, placement, rank).list();
}

int64_t router_sums(const ModelLayout& layout, int ranks) {
  return round_up((std::ssize(layout.layers) + 1) * layout.experts, ranks);
}

int64_t backward_layers(const ModelLayout& layout) { return std::ssize(layout.layers) - layout.first_backward_layer; }

int64_t layer_input_slots(const ModelLayout& layout) {
  return backward_layers(layout) + (layout.first_backward_layer > 0 ? 2 : 1);
}

Bytes total(const std::vector<Buffer>& buffers, Tier tier) {
  Bytes sum;
  for (const Buffer& buffer : buffers) {
    if (buffer.tier == tier) sum += buffer.size;
  }
  return sum;
}

Bytes total(const std::vector<Buffer>& buffers, Tier tier, Category category) {
  Bytes sum;
  for (const Buffer& buffer : buffers) {
    if (buffer.tier == tier && buffer.category == category) sum += buffer.size;
  }
  return sum;
}

}  // namespace shardfit
