#include "model/tower.h"

#include <ATen/ops/mean.h>

#include <utility>

namespace shardfit {

using ops::Into;

// One merger on some tokens. Its results lie in the tower's scratch, and serve the backward.
class Tower::Merging {
 public:
  Merging(const Tower& tower, const MergerSpec& spec, const BranchWeights& weights, Tensor x, Tensor keys)
      : tower_(tower),
        spec_(spec),
        weights_(weights),
        x_(std::move(x)),
        keys_(std::move(keys)),
        tokens_(x_.size(0) / tower.spec_.patches_per_token()),
        width_(tower.spec_.joined_width(spec)) {}

  Tensor output() const { return tower_.scratch(kOutput, tokens_, tower_.spec_.output); }

  // All but the last layer.
  void project() {
    Tensor patches = x_;
    if (!spec_.patch_norm.empty()) {
      patches = like_x(kPatches);
      ops::norm(patches, x_, weights_.norms.at(MergerSpec::kPatchNorm).weights);
    }
    Tensor mean = rows(kMean);
    joined_ = spec_.averages ? at::mean_out(mean, by_token(patches), 1) : patches.view({tokens_, width_});
    normed_ = joined_;
    if (!spec_.token_norm.empty()) {
      normed_ = rows(kTokens);
      ops::norm(normed_, joined_, weights_.norms.at(MergerSpec::kTokenNorm).weights);
    }
    if (!spec_.matrix.empty()) return;
    const Linear& in = weights_.linears.at(MergerSpec::kIn);
    tower_.projector_.forward(rows(kProjected), normed_, in, Into::kReplace, adapters_of(in));
  }

  void write_output() const {
    if (!spec_.matrix.empty()) {
      return ops::matmul(output(), normed_, weights_.others.at(MergerSpec::kMatrix).value, Into::kReplace);
    }
    const Linear& out = weights_.linears.at(MergerSpec::kOut);
    ops::activate(rows(kActivated), rows(kProjected), Activation::kGelu);
    tower_.projector_.forward(output(), rows(kActivated), out, Into::kReplace, adapters_of(out));
  }

  // After project(), with the gradient in output().
  void backward(const Tensor& d_x) const {
    Tensor d_joined = layers_backward();
    if (!spec_.token_norm.empty()) {
      const Tensor d_normed = std::exchange(d_joined, rows(kProjected).zero_());
      weights_.norms.at(MergerSpec::kTokenNorm).backward(d_joined, d_normed, joined_);
    }
    Tensor d_patches = like_x(kPatches);
    if (spec_.averages) {
      by_token(d_patches).copy_(d_joined.div_(tower_.spec_.patches_per_token()).unsqueeze(1));
    } else {
      d_patches = d_joined.view(x_.sizes());
    }
    if (!spec_.patch_norm.empty()) {
      weights_.norms.at(MergerSpec::kPatchNorm).backward(d_x.defined() ? d_x : like_x(kOutput).zero_(), d_patches, x_);
    } else if (d_x.defined()) {
      d_x.add_(d_patches);
    }
  }

 private:
  enum Slot { kPatches, kMean, kTokens, kProjected, kActivated, kOutput, kNarrow };
  static_assert(kNarrow + 1 == kTowerScratchSlots);

  Tensor rows(Slot slot) const { return tower_.scratch(slot, tokens_, width_); }
  Tensor like_x(Slot slot) const { return tower_.scratch(slot, x_.size(0), x_.size(1)); }
  Tensor by_token(const Tensor& patches) const { return patches.view({tokens_, -1, x_.size(1)}); }

  AdapterPass adapters_of(const Linear& linear) const {
    if (linear.adapters.empty()) return {};
    const Tensor both = tower_.scratch(kNarrow, tokens_, linear.ranks_before + linear.a.size(0)).view({-1});
    return {keys_, matrix_at(both, tokens_ * linear.ranks_before, tokens_, linear.a.size(0))};
  }

  // Returns the gradient of normed_.
  Tensor layers_backward() const {
    Tensor d_normed = rows(kActivated);
    if (!spec_.matrix.empty()) {
      const Weight& matrix = weights_.others.at(MergerSpec::kMatrix);
      if (matrix.gradient.defined()) ops::matmul(matrix.gradient, normed_.t(), output(), Into::kAdd);
      ops::matmul(d_normed, output(), matrix.value.t(), Into::kReplace);
      return d_normed;
    }
    const Projector& projector = tower_.projector_;
    const Linear& out = weights_.linears.at(MergerSpec::kOut);
    const Tensor activated = rows(kActivated);
    const Projector::Backward last = projector.backward(output(), out, adapters_of(out), Into::kAdd);
    last.input_gradient(activated);
    ops::activate_backward(rows(kProjected), activated, Activation::kGelu);
    projector.fill_narrow(activated, out, adapters_of(out));
    last.add_weight_gradients(activated);

    const Linear& in = weights_.linears.at(MergerSpec::kIn);
    const Projector::Backward first = projector.backward(rows(kProjected), in, adapters_of(in), Into::kAdd);
    first.add_weight_gradients(normed_);
    first.input_gradient(d_normed);
    return d_normed;
  }

  const Tower& tower_;
  const MergerSpec& spec_;
  const BranchWeights& weights_;
  Tensor x_;
  Tensor keys_;
  int64_t tokens_;
  int64_t width_;
  Tensor joined_;  // [tokens, width], before the token's norm and after it.
  Tensor normed_;
};

Tower::Tower(const ModelContext& model, int64_t kept_layers)
    : spec_(*model.spec.tower),
      layout_(*model.layout.tower),
      context_{spec_.stack,
               layout_.stack,
               model.memory,
               model.compute,
               tower_limits(spec_, model.limits),
               kept_layers,
               /*kept_tiles=*/0,
               model.limits.largest_image,
               model.compute_capability},
      blocks_(context_),
      projector_(context_),
      wide_(model.memory.buffer("patch_values", at::kFloat)) {}

std::vector<Range> Tower::chunks(const PatchBatch& batch) const {
  return chunks_of({0, batch.tokens}, tower_chunk_tokens(spec_, context_.limits));
}

Range Tower::patches_of(Range tokens) const {
  return {tokens.begin * spec_.patches_per_token(), tokens.end * spec_.patches_per_token()};
}

BranchWeights Tower::weights_of(const LayerLayout& layout, int64_t layer, const UnitTensors& unit) const {
  return view_weights(layout, layer, spec_.stack.norm_epsilon, /*part=*/0, unit, /*has_tokens=*/false)[0];
}

Tensor Tower::scratch(int64_t slot, int64_t rows, int64_t columns) const {
  const int64_t offset = slot * tower_scratch_slot(spec_, layout_, context_.limits);
  return matrix_at(context_.activations("tower_scratch"), offset, rows, columns);
}

Tensor Tower::pixels(int64_t patches) const {
  return context_.memory.buffer("pixels", at::kByte).narrow(0, 0, patches * spec_.format.patch_bytes());
}

// ---- The stem

// [patches, 3 x frames x patch x patch], in the order of the convolution's weights.
Tensor Tower::normalised(Range patches) const {
  const ImageFormat& format = spec_.format;
  const int64_t count = patches.size();
  const int64_t area = int64_t{format.patch} * format.patch;
  const Tensor values = matrix_at(wide_, 0, 3, count * area);
  values.copy_(slice(pixels(patches.end).view({-1, area, 3}), patches).view({-1, 3}).t());
  for (int channel = 0; channel < 3; ++channel) {
    values[channel].mul_(format.rescale).sub_(format.mean[channel]).div_(format.deviation[channel]);
  }
  Tensor inputs = scratch(0, count, spec_.patch_inputs());
  inputs.view({count, 3, format.frames, area}).copy_(values.view({3, count, 1, area}).transpose(0, 1));
  return inputs;
}

void Tower::embed(const PatchBatch& batch, const UnitTensors& unit, const Tensor& x) const {
  const BranchWeights weights = weights_of(layout_.stem, 0, unit);
  const int64_t hidden = spec_.stack.hidden;
  const Tensor matrix = weights.others.at(TowerSpec::kPatchMatrix).value.view({hidden, -1});
  for (const Range chunk : chunks(batch)) {
    const Range patches = patches_of(chunk);
    const Tensor y = slice(x, patches);
    ops::matmul(y, normalised(patches), matrix.t(), Into::kReplace);
    if (spec_.patch_bias) ops::add_bias(y, weights.others.at(TowerSpec::kPatchBias).value);
    if (!batch.taps.defined()) continue;
    const Tensor sum = matrix_at(wide_, 0, patches.size(), hidden);
    const Tensor rows = matrix_at(wide_, sum.numel(), patches.size(), hidden);
    ops::convert(sum, y);
    for (int64_t tap = 0; tap < batch.taps.size(0); ++tap) {
      ops::copy_rows(rows, {}, weights.others.at(TowerSpec::kPositions).value, slice(batch.taps[tap], patches));
      sum.addcmul_(rows, slice(batch.tap_weights[tap], patches).unsqueeze(1));
    }
    ops::convert(y, sum);
  }
}

void Tower::embed_backward(const PatchBatch& batch, const UnitTensors& unit, const Tensor& d_x) const {
  const BranchWeights weights = weights_of(layout_.stem, 0, unit);
  const auto gradient_of = [&weights](WeightId id) {
    return weights.others.contains(id) ? weights.others.at(id).gradient : Tensor();
  };
  const int64_t hidden = spec_.stack.hidden;
  for (const Range chunk : chunks(batch)) {
    const Range patches = patches_of(chunk);
    const Tensor d_y = slice(d_x, patches);
    if (const Tensor d_matrix = gradient_of(TowerSpec::kPatchMatrix); d_matrix.defined()) {
      ops::matmul(d_matrix.view({hidden, -1}), d_y.t(), normalised(patches), Into::kAdd);
    }
    if (const Tensor d_bias = gradient_of(TowerSpec::kPatchBias); d_bias.defined()) ops::bias_backward(d_bias, d_y);
    const Tensor d_table = gradient_of(TowerSpec::kPositions);
    for (int64_t tap = 0; d_table.defined() && tap < batch.taps.size(0); ++tap) {
      const Tensor rows = matrix_at(wide_, 0, patches.size(), hidden);
      ops::convert(rows, d_y);
      rows.mul_(slice(batch.tap_weights[tap], patches).unsqueeze(1));
      ops::add_rows(d_table, slice(batch.taps[tap], patches), rows, {});
    }
  }
}

// ---- The mergers

// [the most tokens, output]: the sweep's images one after another, each row by row.
Tensor Tower::features(std::size_t merger) const {
  const int64_t tokens = context_.limits.tokens / spec_.patches_per_token();
  return matrix_at(context_.activations("image_features"), static_cast<int64_t>(merger) * tokens * spec_.output, tokens,
                   spec_.output);
}

Tensor Tower::saved_input(std::size_t merger, const PatchBatch& batch) const {
  int64_t before = 0;
  for (std::size_t other = 0; other < merger; ++other) before += layout_.has_backward(spec_, other) ? 1 : 0;
  const int64_t hidden = spec_.stack.hidden;
  return matrix_at(context_.activations("merger_inputs"), before * context_.limits.tokens * hidden, batch.stack.tokens,
                   hidden);
}

void Tower::merge(std::size_t merger, const PatchBatch& batch, const UnitTensors& unit, const Tensor& x,
                  bool for_backward) const {
  if (for_backward && layout_.has_backward(spec_, merger)) ops::convert(saved_input(merger, batch), x);
  const BranchWeights weights =
      weights_of(layout_.mergers[merger], spec_.stack.layers + static_cast<int64_t>(merger), unit);
  for (const Range chunk : chunks(batch)) {
    const Tensor keys = batch.token_keys.defined() ? slice(batch.token_keys, chunk) : Tensor();
    Merging merging(*this, spec_.mergers[merger], weights, slice(x, patches_of(chunk)), keys);
    merging.project();
    merging.write_output();
    ops::copy_rows(features(merger), slice(batch.token_places, chunk), merging.output(), {});
  }
}

void Tower::merge_backward(std::size_t merger, const PatchBatch& batch, const UnitTensors& unit,
                           const Tensor& d_x) const {
  const BranchWeights weights =
      weights_of(layout_.mergers[merger], spec_.stack.layers + static_cast<int64_t>(merger), unit);
  for (const Range chunk : chunks(batch)) {
    const Range patches = patches_of(chunk);
    const Tensor keys = batch.token_keys.defined() ? slice(batch.token_keys, chunk) : Tensor();
    Merging merging(*this, spec_.mergers[merger], weights, slice(saved_input(merger, batch), patches), keys);
    merging.project();
    ops::copy_rows(merging.output(), {}, features(merger), slice(batch.token_places, chunk));
    merging.backward(d_x.defined() ? slice(d_x, patches) : Tensor());
  }
}

// ---- Where the decoder meets it

Tensor Tower::features(std::size_t merger, const Batch& batch) const {
  return features(merger).narrow(0, batch.first_feature, batch.image_tokens.size(0));
}

void Tower::place_features(const Batch& batch, const Tensor& x) const {
  if (batch.image_tokens.defined()) ops::copy_rows(x, batch.image_tokens, features(0, batch), {});
}

void Tower::add_features(int64_t layer, const Batch& batch, const Tensor& x) const {
  if (!batch.image_tokens.defined()) return;
  for (const Range chunk : chunks_of({0, batch.image_tokens.size(0)}, tower_chunk_tokens(spec_, context_.limits))) {
    const Tensor sum = scratch(0, chunk.size(), spec_.output);
    ops::copy_rows(sum, {}, x, slice(batch.image_tokens, chunk));
    sum.add_(slice(features(layer + 1, batch), chunk));
    ops::copy_rows(x, slice(batch.image_tokens, chunk), sum, {});
  }
}

void Tower::take_gradient(std::size_t merger, const Batch& batch, const Tensor& d_x) const {
  if (!batch.image_tokens.defined() || !layout_.has_backward(spec_, merger)) return;
  ops::copy_rows(features(merger, batch), {}, d_x, batch.image_tokens);
}

}  // namespace shardfit
