#include "model/decoder.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"

namespace shardfit {

using ops::Into;

Decoder::Decoder(const ModelContext& context, Attention attention)
    : context_(context),
      spec_(context.spec),
      attention_(std::move(attention)),
      projector_(context),
      rotary_(context),
      saved_{context.activations("saved_qkv"),
             context.activations("saved_attention"),
             context.memory.buffer("saved_log_sums", at::kFloat),
             context.activations("saved_residual"),
             context.activations("saved_mlp_in"),
             context.activations("saved_raw_qk"),
             context.activations("saved_branches"),
             context.activations("saved_adapters")},
      normed_(context.activations("normed")),
      mlp_activation_(context.activations("mlp_activation")),
      branch_gradient_(context.activations("branch_gradient")),
      branch_output_(context.activations("branch_output")),
      qkv_by_head_(context.activations("qkv_by_head")) {}

// ---- Views

int64_t Decoder::kept_index(int64_t layer) const { return layer - (spec_.layers - context_.rank.kept_layers); }

Decoder::Work Decoder::work(const Batch::Pass& pass, const LayerWeights& weights) const {
  const int64_t sweep = context_.placement.limits.tokens;
  const int64_t kept = kept_index(weights.index);
  const int64_t first = kept < 0 ? context_.rank.kept_layers * sweep : kept * sweep + pass.first_token;
  const auto rows = [&](const Tensor& flat, int64_t width) {
    return matrix_at(flat, first * width, pass.tokens, width);
  };
  Saved saved{rows(saved_.qkv, spec_.qkv_width()), rows(saved_.attention, spec_.attention_width()),
              rows(saved_.log_sums, spec_.heads).view({spec_.heads, pass.tokens}), rows(saved_.residual, spec_.hidden),
              rows(saved_.mlp_in, spec_.mlp_in_width())};
  if (weights.query_norm.exists()) {
    saved.raw_qk = rows(saved_.raw_qk, (spec_.heads + spec_.kv_heads) * spec_.head_dim);
  }
  if (weights.attention_post_norm.exists()) {
    saved.branches = rows(saved_.branches, 2 * spec_.hidden).view({2, pass.tokens, spec_.hidden});
  }
  if (context_.layout.layer_ranks > 0) saved.narrow = rows(saved_.narrow, context_.layout.layer_ranks).view({-1});
  return {pass, weights, saved};
}

Decoder::Exit Decoder::exit_of(const Work& work, Site site) const {
  const LayerWeights& weights = work.weights;
  const bool mlp = site == Site::kMlpOut;
  return {mlp ? weights.mlp_out : weights.attention_out,
          mlp ? weights.mlp_post_norm : weights.attention_post_norm,
          work.saved.branches.defined() ? work.saved.branches[mlp ? 1 : 0] : Tensor(),
          {spec_.residual_dropout, work.pass.dropout_keys, site_of(weights.index, site)}};
}

ops::AttentionShape Decoder::attention_shape(const Work& work) const {
  const int64_t layer = work.weights.index;
  return {.heads = spec_.heads,
          .kv_heads = spec_.kv_heads,
          .head_dim = spec_.head_dim,
          .compute_capability = context_.compute_capability,
          .scale = spec_.attention_scale,
          .window = spec_.windows.empty() ? 0 : spec_.windows[layer],
          .score_cap = spec_.score_cap,
          .dropout = {spec_.attention_dropout, work.pass.dropout_keys, site_of(layer, Site::kAttention)}};
}

Tensor Decoder::scratch(const Tensor& buffer, const Work& work, int64_t width) {
  return matrix_at(buffer, 0, work.pass.tokens, width);
}

// ---- Into and out of a branch

// Returns the norm of x, as scratch. Starts `next`, unless it is undefined, as the residual that the branch adds to.
Tensor Decoder::enter(const Work& work, const Tensor& x, const NormLayer& norm, const Tensor& next) const {
  Tensor normed = scratch(normed_, work, spec_.hidden);
  if (next.defined() && spec_.normed_residual_scale == 0) {
    ops::norm_and_copy(normed, next, x, norm.weights);
    return normed;
  }
  ops::norm(normed, x, norm.weights);
  if (!next.defined()) return normed;
  ops::convert(next, normed);
  next.mul_(spec_.normed_residual_scale);
  return normed;
}

// Through the branch's first matrix, whose output has the gradient d_y, and its norm. d_x is the residual's gradient.
void Decoder::enter_backward(const Work& work, const Tensor& d_x, const Tensor& d_y, const Tensor& x,
                             const NormLayer& norm, const Linear& linear) const {
  const Projector::Backward through = projector_.backward(d_y, linear, work.adapters());
  if (linear.is_trained()) through.add_weight_gradients(enter(work, x, norm, {}));
  const Tensor d_normed = scratch(branch_gradient_, work, spec_.hidden);
  through.input_gradient(d_normed);
  if (spec_.normed_residual_scale > 0) {
    d_normed.add_(d_x, spec_.normed_residual_scale);
    d_x.zero_();
  }
  norm.backward(d_x, d_normed, x);
}

// Adds the branch's result to y.
void Decoder::leave(const Work& work, const Tensor& y, const Tensor& x, const Exit& exit) const {
  if (!exit.post_norm.exists() && !exit.dropout.active())
    return projector_.forward(y, x, exit.linear, Into::kAdd, work.adapters());
  const Tensor output = scratch(branch_output_, work, spec_.hidden);
  projector_.forward(exit.post_norm.exists() ? exit.before_norm : output, x, exit.linear, Into::kReplace,
                     work.adapters());
  if (exit.post_norm.exists()) ops::norm(output, exit.before_norm, exit.post_norm.weights);
  if (exit.dropout.active()) {
    ops::dropout(y, output, exit.dropout, Into::kAdd);
  } else {
    y.add_(output);
  }
}

// Returns the gradient of the last matrix's output.
Tensor Decoder::leave_backward(const Work& work, const Tensor& d_y, const Exit& exit) const {
  Tensor d_output = d_y;
  if (exit.dropout.active()) {
    d_output = scratch(exit.post_norm.exists() ? normed_ : branch_output_, work, spec_.hidden);
    ops::dropout(d_output, d_y, exit.dropout, Into::kReplace);
  }
  if (!exit.post_norm.exists()) return d_output;
  Tensor d_before_norm = scratch(branch_output_, work, spec_.hidden).zero_();
  exit.post_norm.backward(d_before_norm, d_output, exit.before_norm);
  return d_before_norm;
}

// ---- Attention

// Rotates q and k in saved.qkv, after their norms if they have any; or takes the gradient that it holds back that way.
void Decoder::place_heads(const Work& work, bool windowed_layer, bool backward) const {
  const Saved& saved = work.saved;
  if (!work.weights.query_norm.exists()) return rotary_.rotate(saved.qkv, work.pass, windowed_layer, backward);
  rotary_.norm_and_rotate(saved.qkv, saved.raw_qk, work.weights, work.pass, windowed_layer, backward);
}

// Fills saved.residual.
void Decoder::attention_branch(const Work& work, const Tensor& x) const {
  const Saved& saved = work.saved;
  const ops::AttentionShape shape = attention_shape(work);
  const Tensor projected = spec_.qkv_by_head ? scratch(qkv_by_head_, work, spec_.qkv_width()) : saved.qkv;
  projector_.forward(projected, enter(work, x, work.weights.attention_norm, saved.residual), work.weights.qkv,
                     Into::kReplace, work.adapters());
  if (spec_.qkv_by_head) {
    saved.qkv.view({-1, 3, spec_.heads, spec_.head_dim})
        .copy_(projected.view({-1, spec_.heads, 3, spec_.head_dim}).transpose(1, 2));
  }
  place_heads(work, shape.window > 0, /*backward=*/false);
  if (attention_) {
    attention_(saved.attention, saved.qkv, work.weights.index, shape);
  } else {
    ops::attention(saved.attention, saved.log_sums, saved.qkv, work.pass.rows, shape);
  }
  leave(work, saved.residual, saved.attention, exit_of(work, Site::kAttentionOut));
}

void Decoder::attention_branch_backward(const Work& work, const Tensor& x, const Tensor& d_x) const {
  const Saved& saved = work.saved;
  const ops::AttentionShape shape = attention_shape(work);
  const Exit exit = exit_of(work, Site::kAttentionOut);
  const Tensor d_output = leave_backward(work, d_x, exit);
  const Tensor d_attention = scratch(branch_gradient_, work, spec_.attention_width());
  const Projector::Backward through = projector_.backward(d_output, exit.linear, work.adapters());
  through.add_weight_gradients(saved.attention);
  through.input_gradient(d_attention);

  // From here on saved.qkv holds its gradient.
  ops::attention_backward(saved.qkv, d_attention, saved.attention, saved.log_sums, work.pass.rows, shape);
  place_heads(work, shape.window > 0, /*backward=*/true);
  const Tensor d_projected = spec_.qkv_by_head ? scratch(qkv_by_head_, work, spec_.qkv_width()) : saved.qkv;
  if (spec_.qkv_by_head) {
    d_projected.view({-1, spec_.heads, 3, spec_.head_dim})
        .copy_(saved.qkv.view({-1, 3, spec_.heads, spec_.head_dim}).transpose(1, 2));
  }
  enter_backward(work, d_x, d_projected, x, work.weights.attention_norm, work.weights.qkv);
}

// ---- The MLP

Tensor Decoder::activation(const Work& work) const {
  Tensor activated = scratch(mlp_activation_, work, spec_.mlp);
  ops::activate(activated, work.saved.mlp_in, spec_.activation);
  return activated;
}

void Decoder::mlp_branch_backward(const Work& work, const Tensor& d_x) const {
  const Exit exit = exit_of(work, Site::kMlpOut);
  const Tensor d_output = leave_backward(work, d_x, exit);
  const Tensor activated = scratch(mlp_activation_, work, spec_.mlp);
  const Projector::Backward through = projector_.backward(d_output, exit.linear, work.adapters());
  through.input_gradient(activated);
  // After this saved.mlp_in holds its gradient, and `activated` its own value.
  ops::activate_backward(work.saved.mlp_in, activated, spec_.activation);
  if (kept_index(work.weights.index) < 0 && !exit.post_norm.exists()) {  // The recomputation stopped short of this.
    projector_.fill_narrow(activated, exit.linear, work.adapters());
  }
  through.add_weight_gradients(activated);
  enter_backward(work, d_x, work.saved.mlp_in, work.saved.residual, work.weights.mlp_norm, work.weights.mlp_in);
}

// ---- The layer

void Decoder::forward(const Batch& batch, int64_t layer, const UnitTensors& unit, const Tensor& x,
                      const Tensor& y) const {
  const LayerWeights weights(context_, layer, unit);
  for (const Batch::Pass& pass : batch.passes) {
    const Work now = work(pass, weights);
    attention_branch(now, pass.rows_of(x));
    projector_.forward(now.saved.mlp_in, enter(now, now.saved.residual, weights.mlp_norm, pass.rows_of(y)),
                       weights.mlp_in, Into::kReplace, now.adapters());
    leave(now, pass.rows_of(y), activation(now), exit_of(now, Site::kMlpOut));
  }
}

void Decoder::backward(const Batch& batch, int64_t layer, const UnitTensors& unit, const Tensor& x,
                       const Tensor& d_x) const {
  SHARDFIT_ASSERT(!attention_);
  LayerWeights weights(context_, layer, unit);
  if (unit.blank) {
    std::vector<Tensor> written;  // By the first pass.
    for (Linear* linear : weights.linears()) {
      linear->into_gradients = Into::kReplace;
      if (!batch.passes.empty()) std::ranges::move(linear->matrix_gradients(), std::back_inserter(written));
    }
    unit.zero_if_blank(std::move(written));
  }
  for (const Batch::Pass& pass : batch.passes) {
    const Work now = work(pass, weights);
    if (kept_index(layer) < 0) {  // The forward again, short of the last matrix unless a norm follows it.
      attention_branch(now, pass.rows_of(x));
      projector_.forward(now.saved.mlp_in, enter(now, now.saved.residual, weights.mlp_norm, {}), weights.mlp_in,
                         Into::kReplace, now.adapters());
      if (const Exit exit = exit_of(now, Site::kMlpOut); exit.post_norm.exists()) {
        projector_.forward(exit.before_norm, activation(now), exit.linear, Into::kReplace, now.adapters());
      }
    }
    mlp_branch_backward(now, pass.rows_of(d_x));
    attention_branch_backward(now, pass.rows_of(x), pass.rows_of(d_x));
    for (Linear* linear : weights.linears()) linear->into_gradients = Into::kAdd;
  }
}

std::vector<std::pair<const char*, Tensor>> Decoder::inner_tensors(const Batch::Pass& pass, int64_t layer,
                                                                   const UnitTensors& unit, bool backward) const {
  const LayerWeights weights(context_, layer, unit);
  const Work now = work(pass, weights);
  const std::pair qkv("the query, key and value projection", now.saved.qkv);
  const std::pair mlp_in("the MLP's first projection", now.saved.mlp_in);
  if (backward) return {mlp_in, qkv};
  return {qkv,
          {"the attention", now.saved.attention},
          {"the sum after attention", now.saved.residual},
          mlp_in,
          {"the MLP's activation", scratch(mlp_activation_, now, spec_.mlp)}};
}

}  // namespace shardfit
