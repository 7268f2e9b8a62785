#include "infer/cached_model.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "device/pinned.h"
#include "model/decoder.h"
#include "model/embedding.h"
#include "model/head.h"
#include "model/planned_memory.h"
#include "model/tower.h"
#include "state_io/load.h"
#include "state_io/packer.h"
#include "zero/unpacking.h"

namespace shardfit {
namespace {

class CachedModel : public LanguageModel {
 public:
  CachedModel(const PreparedJob& prepared, const InferencePlan& plan, std::unique_ptr<Backend> backend)
      : backend_(std::move(backend)),
        spec_(prepared.spec),
        layout_(lay_out_for_inference(spec_, prepared.tuning, plan.placement.compute)),
        memory_(*backend_, requests_for(plan.buffers), {}),
        context_{spec_,
                 layout_,
                 memory_,
                 plan.placement.compute,
                 plan.placement.limits,
                 /*kept_layers=*/0,
                 /*kept_tiles=*/0,
                 plan.shape.context,
                 plan.hardware.ranks.front().compute_capability},
        decoder_(context_),
        head_(context_),
        tower_(layout_.tower ? std::make_unique<Tower>(context_, /*kept_layers=*/0) : nullptr),
        trained_(load(layout_.trained, 0, prepared.weights)),
        frozen_(load(layout_.frozen, layout_.trained.elements, prepared.weights)),
        slots_(plan.shape.sequences) {
    decoder_.prepare();
    if (tower_) tower_->blocks().prepare();
  }

  std::span<float> next_logits(std::span<const Sequence> sequences) override {
    const c10::InferenceMode no_bookkeeping;
    const int64_t room = context_.limits.pass_tokens;
    const Tensor logits =
        matrix_at(memory_.buffer("next_logits", at::kFloat), 0, std::ssize(sequences), spec_.vocabulary);
    int64_t tokens = 0;
    int64_t finished = 0;
    const auto run_pass = [&] {
      finished += run(logits.narrow(0, finished, logits.size(0) - finished));
      tokens = 0;
    };
    for (const Sequence& sequence : sequences) {
      const auto& [slot, ids, images] = sequence;
      SHARDFIT_ASSERT(!ids.empty() && std::ssize(ids) <= context_.longest_row && (images.empty() || tower_));
      std::vector<PlacedImage> places(images.size());
      std::ranges::transform(images, places.begin(), &SequenceImage::place);
      int64_t next = take_slot(sequence);
      const auto add_tokens_up_to = [&](int64_t end) {
        for (const Range fresh : chunks_of({next, std::max(next, end)}, room)) {
          if (tokens + fresh.size() > room) run_pass();
          tokens += fresh.size();
          pass_rows_.push_back({sequence.ids, fresh, sequence.slot, places});
          next = fresh.end;
        }
      };
      for (const SequenceImage& image : images) {  // The tower's outputs hold one at a time.
        if (end_of(image.place) <= next) continue;
        add_tokens_up_to(image.place.first_token);
        if (tokens > 0) run_pass();
        run_tower(image);
        add_tokens_up_to(end_of(image.place));
      }
      add_tokens_up_to(std::ssize(ids));
    }
    run_pass();
    const Tensor on_host = slice(memory_.buffer("next_logits", at::kFloat, Tier::kHost), {0, logits.numel()});
    copy_and_wait(on_host, logits);
    return {on_host.data_ptr<float>(), static_cast<std::size_t>(on_host.numel())};
  }

  int64_t computed_tokens() const override { return computed_tokens_; }

 private:
  struct SeenImage {
    PlacedImage place;
    std::size_t digest = 0;  // Of its pixels.

    friend bool operator==(const SeenImage&, const SeenImage&) = default;
  };

  struct Slot {
    std::vector<int32_t> ids;  // Whose keys and values it holds.
    std::vector<SeenImage> images;
  };

  int64_t end_of(const PlacedImage& image) const { return image.first_token + spec_.tower->format.tokens(image.grid); }

  // Returns how many of the sequence's tokens its slot has already.
  int64_t take_slot(const Sequence& sequence) {
    Slot& slot = slots_.at(sequence.slot);
    // The last token is computed in any case: the cache does not hold its logits.
    int64_t known = std::min(tokens_computed_alike(context_, slot.ids, sequence.ids), std::ssize(sequence.ids) - 1);
    std::vector<SeenImage> images;
    images.reserve(sequence.images.size());
    for (const auto& [place, rgb] : sequence.images) {
      images.push_back({place, std::hash<std::string_view>()({reinterpret_cast<const char*>(rgb.data()), rgb.size()})});
    }
    const auto stop_at = [&](const std::vector<SeenImage>& some, const std::vector<SeenImage>& others) {
      for (const SeenImage& image : some) {
        if (std::ranges::count(others, image) > 0 && end_of(image.place) <= known) continue;
        known = std::min<int64_t>(known, image.place.first_token);
      }
    };
    stop_at(images, slot.images);
    stop_at(slot.images, images);
    if (layout_.recurrent && known < std::ssize(slot.ids)) known = 0;
    slot = {{sequence.ids.begin(), sequence.ids.end()}, std::move(images)};
    return known;
  }

  void run_tower(const SequenceImage& image) const {
    const TowerSpec& spec = tower_->spec();
    const TowerLayout& layout = tower_->layout();
    const Tensor host = memory_.buffer("patch_indices", at::kInt, Tier::kHost);
    const Tensor device = memory_.buffer("patch_indices", at::kInt);
    const Batch::Image only{image.place.grid};
    const PatchBatch patches = tower_->pack({&only, 1}, host, device);
    copy_and_wait(slice(device, {0, patches.indices}), slice(host, {0, patches.indices}));
    const Tensor pixels = tower_->pixels(patches.stack.tokens);
    SHARDFIT_ASSERT(pixels.numel() == std::ssize(image.rgb));
    const Tensor staged = slice(memory_.buffer("pixels", at::kByte, Tier::kHost), {0, pixels.numel()});
    cut_into_patches(spec, only.grid, image.rgb.data(), staged.data_ptr<std::uint8_t>());
    copy_and_wait(pixels, staged);

    const Tensor residuals = context_.activations("tower_residuals");
    Tensor x = matrix_at(residuals, 0, patches.stack.tokens, spec.stack.hidden);
    Tensor y = matrix_at(residuals, x.numel(), patches.stack.tokens, spec.stack.hidden);
    tower_->start(patches);
    tower_->embed(patches, tensors_of(layout.stem.units[0]), x);
    for (int64_t layer = 0; layer < spec.stack.layers; ++layer) {
      const LayerStep step = forward_steps(layout.stack, layer).front();
      tower_->blocks().run(step, patches.stack, tensors_of(step.unit), x, y);
      std::swap(x, y);
      for (const std::size_t merger : spec.mergers_after(layer)) {
        tower_->merge(merger, patches, tensors_of(layout.mergers[merger].units[0]), x, /*for_backward=*/false);
      }
    }
  }

  void copy_and_wait(const Tensor& to, const Tensor& from) const {
    copy_pinned(to, from);
    if (const auto copied = backend_->mark(/*timed=*/false)) copied->block_host();
  }

  // Returns a view of each group as it is stored. They lie in the buffer from `offset` elements of the compute type on.
  std::vector<Tensor> load(const GroupSet& set, int64_t offset, const WeightIndex& index) const {
    Tensor rest = context_.activations("weights").slice(0, offset);
    if (set.packed) rest = rest.view(scalar_type(kPackedWord));
    const Tensor staging = memory_.buffer("staging", at::kFloat, Tier::kHost).view({2, -1});
    Packer packer(index, context_.compute);
    std::vector<Tensor> groups;
    for (const Group& group : set.groups) {
      const Tensor& whole = groups.emplace_back(rest.narrow(0, 0, group.stored()));
      for (const Range chunk : chunks_of({0, group.stored()}, staging.size(1))) {
        const Tensor values = staging[0].view(rest.scalar_type()).narrow(0, 0, chunk.size());
        if (set.packed) {
          packer.load(group, chunk, values);
        } else {
          load_elements(group, chunk, index, /*seed=*/0, values, staging[1], context_.compute);
        }
        copy_and_wait(slice(whole, chunk), values);
      }
      rest = rest.slice(0, group.stored());
    }
    return groups;
  }

  // A packed group lasts until the next is asked for.
  Tensor frozen_group(int index) const {
    const Group& group = layout_.frozen.groups[index];
    if (!layout_.frozen.packed) return frozen_[index];
    if (lies_as(group, context_.compute)) return view_group(frozen_[index], group, context_.compute);
    Tensor whole = context_.activations("unpacked").narrow(0, 0, group.elements);
    unpack_group(whole, frozen_[index], group);
    return whole;
  }

  UnitTensors tensors_of(Unit unit) const {
    return {unit.trained < 0 ? Tensor() : trained_[unit.trained],
            unit.frozen < 0 ? Tensor() : frozen_group(unit.frozen)};
  }

  void upload_pass() {
    const Tensor host = memory_.buffer("indices", at::kInt, Tier::kHost);
    const Tensor device = memory_.buffer("indices", at::kInt);
    batch_ = pack_continuations(context_, pass_rows_, host, device);
    copy_and_wait(slice(device, {0, batch_.indices}), slice(host, {0, batch_.indices}));
  }

  // Computes the pass and empties it. Returns how many sequences end in it; theirs are the first rows of `logits`.
  int64_t run(const Tensor& logits) {
    upload_pass();
    const Tensor residuals = context_.activations("residuals");
    Tensor x = matrix_at(residuals, 0, batch_.tokens, spec_.hidden);
    Tensor y = matrix_at(residuals, x.numel(), batch_.tokens, spec_.hidden);
    for (std::size_t tile = 0; tile < layout_.tiles.size(); ++tile) {
      look_up(batch_.lookups[tile], layout_.tiles[tile], tensors_of(layout_.tiles[tile].embedding).only(), x);
    }
    finish_embedding(context_, batch_, tensors_of(layout_.positions.value_or(Unit{})), x);
    if (tower_) tower_->place_features(batch_, x);
    decoder_.compose_positions(batch_.axes);
    for (int64_t layer = 0; layer < spec_.layers; ++layer) {
      for (const LayerStep& step : forward_steps(layout_, layer))
        decoder_.run(step, batch_, tensors_of(step.unit), x, y);
      if (tower_ && tower_->adds_after(layer)) tower_->add_features(layer, batch_, y);
      std::swap(x, y);
    }
    head_.start(batch_, tensors_of(layout_.final_norm), x);
    for (int64_t tile = 0; tile < layout_.output_tiles; ++tile) {
      head_.write_logits(batch_, tile, tensors_of(layout_.tiles[tile].head).only(), logits);
    }
    computed_tokens_ += batch_.tokens;
    pass_rows_.clear();
    return batch_.targets;
  }

  const std::unique_ptr<Backend> backend_;
  const ModelSpec& spec_;
  const ModelLayout layout_;
  const Memory memory_;
  const ModelContext context_;
  const Decoder decoder_;
  const Head head_;
  const std::unique_ptr<const Tower> tower_;  // Null unless the model reads images.
  const std::vector<Tensor> trained_;         // By group. Adapters count as trained, although nothing is.
  const std::vector<Tensor> frozen_;

  std::vector<Slot> slots_;
  std::vector<Continuation> pass_rows_;  // Of the pass that is being gathered or run.
  Batch batch_;
  int64_t computed_tokens_ = 0;
};

}  // namespace

std::unique_ptr<LanguageModel> make_cached_model(const PreparedJob& prepared, const InferencePlan& plan,
                                                 std::unique_ptr<Backend> backend) {
  at::set_num_threads(plan.hardware.ranks.front().threads);
  return std::make_unique<CachedModel>(prepared, plan, std::move(backend));
}

}  // namespace shardfit
