#include "plan/buffers.h"

#include <algorithm>
#include <array>

#include "base/scratch.h"
#include "plan/reserve.h"
#include "plan/timing.h"
#include "plan/tower.h"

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
    adapters(layout_, placement_.limits);
    if (layout_.tower) tower(*spec_.tower, *layout_.tower);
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
    stack(spec_, layout_, limits, rank_, inputs_.longest_row);

    // Also two for each target, and the bounds of passes and of rows, which may fork. The host fills one copy while the
    // other is uploaded.
    const int64_t image_tokens = layout_.tower ? limits.patches / spec_.tower->patches_per_token() : 0;
    const Bytes indices = aligned(kIndex * (kIndicesPerToken * limits.tokens + 2 * limits.targets + 3 * limits.rows +
                                            kIndicesPerImageToken * image_tokens));
    activation("indices", Lifetime::kSweep, indices);
    add("indices", Category::kActivations, Tier::kHost, Lifetime::kSweep, indices * kRingSlots);
  }

  // A tower runs before the decoder's forward and after its backward, so the two work in the same memory. Only what
  // the tower keeps in between takes more, at the end of the buffer.
  void share(std::string_view name, Lifetime lifetime, Bytes size, bool is_kept = false) {
    const auto found = layout_.tower ? std::ranges::find(buffers_, name, &Buffer::name) : buffers_.end();
    if (found == buffers_.end()) return activation(name, lifetime, size);
    found->size = is_kept ? found->size + aligned(size) : std::max(found->size, aligned(size));
  }

  // The decoder's layers, or the tower's.
  void stack(const ModelSpec& spec, const ModelLayout& layout, const SweepLimits& limits, const RankPlacement& rank,
             int64_t longest_row) {
    const Bytes input = aligned(element_ * (limits.tokens * spec.hidden));
    spread(spec.is_tower ? "tower_inputs" : "layer_inputs", Category::kActivations, Lifetime::kSweep,
           {layer_input_slots(layout) - rank.offloaded_inputs(), rank.host_inputs, rank.disk_inputs}, input);
    activation(spec.is_tower ? "tower_input_ring" : "input_ring", Lifetime::kLayer,
               input * std::min(rank.offloaded_inputs(), kInputRingSlots));

    for (const BufferUse use : {BufferUse::kSaved, BufferUse::kScratch}) {
      const bool is_saved = use == BufferUse::kSaved;
      for (const BlockBuffer& buffer : layout.buffers) {
        if (buffer.use != use) continue;
        share(buffer.name, is_saved ? Lifetime::kSweep : Lifetime::kPass,
              size_of(buffer.element, placement_.compute) * buffer.room(rank.kept_layers, limits),
              is_saved && rank.kept_layers > 0);
      }
    }
    const int64_t rotary_rows = longest_row * spec.rotary_tables() + composed_rotary_rows(spec, limits);
    activation(spec.is_tower ? "tower_rotary_table" : "rotary_table", Lifetime::kRun,
               kFloatSize * (rotary_rows * 2 * std::ssize(spec.rotary.frequencies)));
  }

  void adapters(const ModelLayout& layout, const SweepLimits& limits) {
    share("adapter_narrow", Lifetime::kPass, element_ * (limits.tile() * layout.largest_rank));
    if (layout.adapter_dropout > 0 && layout.largest_rank > 0) {
      share("adapter_dropped", Lifetime::kPass, element_ * (limits.tile() * layout.widest_input));
    }
  }

  void tower(const TowerSpec& spec, const TowerLayout& layout) {
    const SweepLimits limits = tower_limits(spec, placement_.limits);
    const int64_t patches = limits.tokens;
    const int64_t hidden = spec.stack.hidden;
    stack(spec.stack, layout.stack, limits, tower_placement(layout_, rank_), limits.largest_image);
    adapters(layout.stack, limits);

    int64_t with_backward = 0;
    for (std::size_t merger = 0; merger < spec.mergers.size(); ++merger) {
      with_backward += layout.has_backward(spec, merger) ? 1 : 0;
    }
    activation("merger_inputs", Lifetime::kSweep, element_ * (with_backward * patches * hidden));
    activation("image_features", Lifetime::kSweep,
               element_ * (std::ssize(spec.mergers) * (patches / spec.patches_per_token()) * spec.output));
    activation("tower_scratch", Lifetime::kPass,
               element_ * (kTowerScratchSlots * tower_scratch_slot(spec, layout, limits)));
    const int64_t chunk = tower_chunk_tokens(spec, limits) * spec.patches_per_token();
    activation("patch_values", Lifetime::kPass,
               kFloatSize * (chunk * std::max(spec.format.patch_bytes(), spec.position_side > 0 ? 2 * hidden : 0)));

    const auto uploaded = [this](std::string_view name, Bytes size) {
      activation(name, Lifetime::kSweep, size);
      add(name, Category::kActivations, Tier::kHost, Lifetime::kSweep, aligned(size) * kRingSlots);
    };
    uploaded("patch_indices", kIndex * (kIndicesPerPatch * patches));
    uploaded("pixels", Bytes{spec.format.patch_bytes()} * patches);
    add("row_pixels", Category::kActivations, Tier::kHost, Lifetime::kPass,
        Bytes{spec.format.patch_bytes()} * inputs_.most_patches);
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
