#include "model/decoder.h"

#include <ATen/ops/empty.h>

#include <cmath>

namespace shardfit {

using ops::Into;

Decoder::Decoder(const ModelContext& context, int64_t longest_row, int compute_capability)
    : context_(context),
      longest_row_(longest_row),
      shape_{context.spec.heads, context.spec.kv_heads, context.spec.head_dim, compute_capability},
      saved_{context.activations("saved_qkv"), context.activations("saved_attention"),
             context.memory.buffer("saved_log_sums", at::kFloat), context.activations("saved_residual"),
             context.activations("saved_mlp_in")},
      normed_(context.activations("normed")),
      mlp_activation_(context.activations("mlp_activation")),
      branch_gradient_(context.activations("branch_gradient")),
      panels_(context.memory.buffer("widened_panels", at::kFloat)),
      rotary_table_(matrix_at(context.memory.buffer("rotary_table", at::kFloat), 0, longest_row, shape_.head_dim)) {}

void Decoder::prepare() const {
  constexpr int64_t kPositionsAtOnce = 1024;  // Bounds the temporary.
  const ModelSpec& spec = context_.spec;
  const int64_t half = spec.head_dim / 2;
  for (const Range positions : chunks_of({0, longest_row_}, kPositionsAtOnce)) {
    const Tensor part = at::empty({positions.size(), spec.head_dim}, at::kFloat);
    auto* row = part.data_ptr<float>();
    for (int64_t position = positions.begin; position < positions.end; ++position, row += spec.head_dim) {
      for (int64_t i = 0; i < half; ++i) {
        // The angle is rounded to fp32, as it is wherever the model will be run.
        const double angle = static_cast<float>(position) * spec.rotary_frequencies[i];
        row[i] = static_cast<float>(std::cos(angle) * spec.rotary_multiplier);
        row[half + i] = static_cast<float>(std::sin(angle) * spec.rotary_multiplier);
      }
    }
    slice(rotary_table_, positions).copy_(part);
  }
}

Decoder::Parameters Decoder::parameters(const Tensor& flat) const {
  const ModelSpec& spec = context_.spec;
  const auto offset = [&](Role role) { return context_.layout.role_offsets[static_cast<int>(role)]; };
  const auto vector = [&](Role role, int64_t size) {
    return offset(role) < 0 ? Tensor() : flat.narrow(0, offset(role), size);
  };
  const auto linear = [&](Role matrix, Role bias, int64_t out, int64_t in) {
    return Linear{matrix_at(flat, offset(matrix), out, in), vector(bias, out)};
  };
  return {vector(Role::kAttentionNorm, spec.hidden),
          linear(Role::kQkv, Role::kQkvBias, spec.qkv_width(), spec.hidden),
          linear(Role::kAttentionOut, Role::kAttentionOutBias, spec.hidden, spec.attention_width()),
          vector(Role::kMlpNorm, spec.hidden),
          linear(Role::kMlpIn, Role::kMlpInBias, spec.mlp_in_width(), spec.hidden),
          linear(Role::kMlpOut, Role::kMlpOutBias, spec.hidden, spec.mlp)};
}

int64_t Decoder::kept_index(int64_t layer) const { return layer - (context_.spec.layers - context_.rank.kept_layers); }

Decoder::Saved Decoder::saved(int64_t layer, const Batch::Pass& pass) const {
  const ModelSpec& spec = context_.spec;
  const int64_t sweep = context_.placement.limits.tokens;
  const int64_t first =
      kept_index(layer) < 0 ? context_.rank.kept_layers * sweep : kept_index(layer) * sweep + pass.first_token;
  const auto rows = [&](const Tensor& flat, int64_t width) {
    return matrix_at(flat, first * width, pass.tokens, width);
  };
  return {rows(saved_.qkv, spec.qkv_width()), rows(saved_.attention, spec.attention_width()),
          matrix_at(saved_.log_sums, first * spec.heads, spec.heads, pass.tokens), rows(saved_.residual, spec.hidden),
          rows(saved_.mlp_in, spec.mlp_in_width())};
}

// Valid until the next call.
Tensor Decoder::normed(const Tensor& x, const Tensor& weight) const {
  Tensor y = matrix_at(normed_, 0, x.size(0), x.size(1));
  ops::rms_norm(y, x, weight, context_.spec.norm_epsilon);
  return y;
}

void Decoder::project(const Tensor& y, const Tensor& x, const Linear& linear, Into into) const {
  ops::matmul(y, x, linear.matrix.t(), into, panels_);
  if (linear.bias.defined()) ops::add_bias(y, linear.bias);
}

void Decoder::add_weight_gradient(const Linear& gradient, const Tensor& d_y, const Tensor& x) const {
  ops::matmul(gradient.matrix, d_y.t(), x, Into::kAdd, panels_);
  if (gradient.bias.defined()) ops::bias_backward(gradient.bias, d_y);
}

Tensor Decoder::input_gradient(const Tensor& buffer, const Tensor& d_y, const Linear& linear) const {
  Tensor d_x = matrix_at(buffer, 0, d_y.size(0), linear.matrix.size(1));
  ops::matmul(d_x, d_y, linear.matrix, Into::kReplace, panels_);
  return d_x;
}

// The forward, short of the last matrix: all that recomputation repeats.
void Decoder::fill_saved(const Batch::Pass& pass, const Parameters& weights, const Tensor& x,
                         const Saved& saved) const {
  project(saved.qkv, normed(x, weights.attention_norm), weights.qkv, Into::kReplace);
  ops::rotary(saved.qkv, shape_.heads + shape_.kv_heads, rotary_table_, pass.positions, /*inverse=*/false);
  ops::attention(saved.attention, saved.log_sums, saved.qkv, pass.rows, shape_);
  ops::convert(saved.residual, x);
  project(saved.residual, saved.attention, weights.attention_out, Into::kAdd);
  project(saved.mlp_in, normed(saved.residual, weights.mlp_norm), weights.mlp_in, Into::kReplace);
}

void Decoder::forward(const Batch& batch, int64_t layer, const Tensor& weights, const Tensor& x,
                      const Tensor& y) const {
  const Parameters w = parameters(weights);
  for (const Batch::Pass& pass : batch.passes) {
    const Saved s = saved(layer, pass);
    fill_saved(pass, w, x.narrow(0, pass.first_token, pass.tokens), s);
    const Tensor activation = matrix_at(mlp_activation_, 0, pass.tokens, context_.spec.mlp);
    ops::swiglu(activation, s.mlp_in);
    const Tensor out = y.narrow(0, pass.first_token, pass.tokens);
    ops::convert(out, s.residual);
    project(out, activation, w.mlp_out, Into::kAdd);
  }
}

void Decoder::backward(const Batch& batch, int64_t layer, const Tensor& weights, const Tensor& gradient,
                       const Tensor& x, const Tensor& d_x) const {
  const Parameters w = parameters(weights);
  const Parameters g = parameters(gradient);
  const double epsilon = context_.spec.norm_epsilon;
  for (const Batch::Pass& pass : batch.passes) {
    const Tensor in = x.narrow(0, pass.first_token, pass.tokens);
    const Tensor d = d_x.narrow(0, pass.first_token, pass.tokens);
    const Saved s = saved(layer, pass);
    if (kept_index(layer) < 0) fill_saved(pass, w, in, s);

    const Tensor activation = input_gradient(mlp_activation_, d, w.mlp_out);
    ops::swiglu_backward(s.mlp_in, activation);  // Now s.mlp_in holds its gradient, and `activation` its own value.
    add_weight_gradient(g.mlp_out, d, activation);
    add_weight_gradient(g.mlp_in, s.mlp_in, normed(s.residual, w.mlp_norm));
    ops::rms_norm_backward(d, g.mlp_norm, input_gradient(branch_gradient_, s.mlp_in, w.mlp_in), s.residual, w.mlp_norm,
                           epsilon);

    add_weight_gradient(g.attention_out, d, s.attention);
    ops::attention_backward(s.qkv, input_gradient(branch_gradient_, d, w.attention_out), s.attention, s.log_sums,
                            pass.rows, shape_);  // Now s.qkv holds its gradient.
    ops::rotary(s.qkv, shape_.heads + shape_.kv_heads, rotary_table_, pass.positions, /*inverse=*/true);
    add_weight_gradient(g.qkv, s.qkv, normed(in, w.attention_norm));
    ops::rms_norm_backward(d, g.attention_norm, input_gradient(branch_gradient_, s.qkv, w.qkv), in, w.attention_norm,
                           epsilon);
  }
}

}  // namespace shardfit
