#include "doctor/op_cases.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

namespace shardfit {

Tensor Trial::values(at::IntArrayRef sizes) {
  const Tensor rounded = values(sizes, setup_.compute);
  return setup_.reference ? rounded.to(at::kFloat) : rounded;
}

Tensor Trial::values(at::IntArrayRef sizes, at::ScalarType type) {
  const Tensor drawn = at::empty(sizes, at::kFloat);
  std::generate_n(drawn.data_ptr<float>(), drawn.numel(),
                  [this] { return static_cast<float>(random_()) * 0x1p-30F - 2; });
  return drawn.to(type).to(setup_.device);
}

Tensor Trial::indices(int64_t count, int32_t below) {
  std::vector<int32_t> drawn(count);
  for (int32_t& index : drawn) index = static_cast<int32_t>(random_() % below);
  return indices(drawn);
}

Tensor Trial::indices(const std::vector<int32_t>& given) const {
  const Tensor copy = at::empty({std::ssize(given)}, at::kInt);
  std::ranges::copy(given, copy.data_ptr<int32_t>());
  return copy.to(setup_.device);
}

void Trial::expect(const Tensor& result, Accuracy accuracy) {
  results_.push_back({result.to(at::kCPU).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true), accuracy});
}

namespace {

using ops::Form;
using ops::Into;

constexpr std::array kIntos = {Into::kReplace, Into::kAdd};
constexpr int32_t kAnyKey = std::numeric_limits<int32_t>::max();

// The three products of a linear layer, of an adapter, and of one whose weight's gradient is a single row.
void matmul(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const int64_t outputs : {width + 40, int64_t{8}, int64_t{1}}) {
    const Tensor x = trial.values({tokens, width});
    const Tensor weight = trial.values({outputs, width});
    const Tensor y = trial.values({tokens, outputs});
    const Tensor d_x = trial.values({tokens, width});
    const Tensor d_weight = trial.values({outputs, width}, at::kFloat);
    const double scale = outputs == 8 ? 0.5 : 1;
    form.matmul(d_x, y, weight, Into::kAdd, scale);
    if (trial.variants().backward) form.matmul(d_weight, y.t(), x, Into::kAdd, scale);
    form.matmul(y, x, weight.t(), Into::kReplace, scale);
    for (const Tensor& result : {y, d_x, d_weight}) trial.expect(result);
  }
}

void add_bias(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  const Tensor x = trial.values({tokens, width});
  form.add_bias(x, trial.values({width}));
  trial.expect(x);
}

void bias_backward(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  const Tensor d_bias = trial.values({width}, at::kFloat);
  form.bias_backward(d_bias, trial.values({tokens, width}));
  trial.expect(d_bias);
}

ops::Norm some_norm(Trial& trial, NormKind kind, int64_t width) {
  return {kind, 1e-5, trial.values({width}), kind == NormKind::kLayer ? trial.values({width}) : Tensor()};
}

void norm(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const NormKind kind : trial.variants().norms) {
    const Tensor x = trial.values({tokens, width});
    const Tensor y = trial.values({tokens, width});
    form.norm(y, x, some_norm(trial, kind, width));
    trial.expect(y);
  }
}

void norm_and_copy(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const NormKind kind : trial.variants().norms) {
    const Tensor x = trial.values({tokens, width});
    const Tensor y = trial.values({tokens, width});
    const Tensor copy = trial.values({tokens, width});
    const ops::Norm norm = some_norm(trial, kind, width);
    if (trial.setup().reference) {
      form.norm(y, x, norm);
      copy.copy_(x);
    } else {
      form.norm_and_copy(y, copy, x, norm);
    }
    trial.expect(y);
    trial.expect(copy, Accuracy::kExact);
  }
}

void norm_backward(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const NormKind kind : trial.variants().norms) {
    const Tensor x = trial.values({tokens, width});
    const Tensor d_y = trial.values({tokens, width});
    const Tensor d_x = trial.values({tokens, width});
    const Tensor d_weight = trial.values({width}, at::kFloat);
    const Tensor d_bias = kind == NormKind::kLayer ? trial.values({width}, at::kFloat) : Tensor();
    const ops::Norm norm = some_norm(trial, kind, width);
    form.norm_backward(d_x, d_weight, d_bias, d_y, x, norm);
    form.norm_backward(d_x, {}, {}, d_y, x, norm);  // As with a frozen norm.
    trial.expect(d_x);
    trial.expect(d_weight);
    if (d_bias.defined()) trial.expect(d_bias);
  }
}

// Three of four heads are rotated: whole, or in their second half by pairs.
void rotary(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  constexpr int32_t kPositions = 50;
  const int64_t head_dim = width % 2 == 0 ? 64 : 20;
  for (const bool pairs : trial.variants().rotary_pairs) {
    const int64_t first = pairs ? head_dim / 2 : 0;
    const Tensor table = trial.values({kPositions, head_dim - first}, at::kFloat).mul(0.5);
    const Tensor positions = trial.indices(tokens, kPositions);
    for (const bool inverse : {false, true}) {
      const Tensor qkv = trial.values({tokens, 4 * head_dim});
      form.rotary(qkv, {3, head_dim, first, pairs}, table, positions, inverse);
      trial.expect(qkv);
    }
  }
}

// Two query heads, one key head and one value head. The smaller heads turn only in part.
template <bool kBackward>
void norm_and_rotate(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  constexpr int32_t kPositions = 50;
  const int64_t head_dim = width % 2 == 0 ? 128 : 20;
  for (const NormKind kind : trial.variants().norms) {
    if (kind == NormKind::kLayer) continue;
    const ops::HeadNorms norms{2, 1, some_norm(trial, kind, head_dim), some_norm(trial, kind, head_dim)};
    const Tensor table = trial.values({kPositions, head_dim == 20 ? 8 : head_dim}, at::kFloat).mul(0.5);
    const Tensor positions = trial.indices(tokens, kPositions);
    const Tensor qkv = trial.values({tokens, 4 * head_dim});
    const Tensor raw = trial.values({tokens, 3 * head_dim});
    if constexpr (kBackward) {
      const Tensor d_weights = trial.values({2, head_dim}, at::kFloat);
      form.norm_and_rotate_backward(qkv, d_weights[0], d_weights[1], raw, norms, table, positions);
      trial.expect(d_weights);
    } else {
      form.norm_and_rotate(qkv, raw, norms, table, positions);
      trial.expect(raw, Accuracy::kExact);
    }
    trial.expect(qkv);
  }
}

template <bool kBackward>
void activate(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const Activation f : trial.variants().activations) {
    for (const bool gated : trial.variants().gates) {
      const Tensor x = trial.values({tokens, gated ? 2 * width : width});
      const Tensor y = trial.values({tokens, width});
      kBackward ? form.activate_backward(x, y, f) : form.activate(y, x, f);
      trial.expect(x);
      trial.expect(y);
    }
  }
}

void dropout(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const Into into : kIntos) {
    const Tensor from = trial.values({tokens, width});
    const Tensor to = trial.values({tokens, width});
    form.dropout(to, from, {0.25, trial.indices(tokens, kAnyKey), 3}, into);
    trial.expect(to);
  }
}

template <bool kBackward>
void attention(Trial& trial, const Form& form, int64_t longest_row, int64_t width) {
  ops::PackedRows rows;
  rows.bounds = {0, 1, 1 + static_cast<int32_t>(longest_row), 20 + static_cast<int32_t>(longest_row)};
  rows.device_bounds = trial.indices(rows.bounds);
  const int64_t tokens = rows.bounds.back();
  const Variants& variants = trial.variants();
  const int64_t usual_head_dim = variants.head_dim.value_or(width % 2 == 1 ? 20 : width <= 320 ? 64 : 128);
  for (const AttentionVariant& variant : variants.attentions) {
    const int64_t head_dim = variant.tower_head_dim > 0 ? variant.tower_head_dim : usual_head_dim;
    ops::AttentionShape shape{.heads = 4,
                              .kv_heads = variants.grouped_queries ? 2 : 4,
                              .head_dim = head_dim,
                              .compute_capability = trial.setup().compute_capability,
                              .window = variant.window ? 16 : 0,
                              .score_cap = variant.score_cap ? 3.0 : 0.0,
                              .both_ways = variant.tower_head_dim > 0};
    if (variant.dropout) shape.dropout = {0.25, trial.indices(tokens, kAnyKey), 5};
    rows.prefixes = variant.prefix ? std::vector<int32_t>{1, 9, 4} : std::vector<int32_t>();
    rows.spans.clear();
    if (variant.spans) rows.spans.push_back({rows.bounds[2] + 1, rows.bounds[3] - 1});
    // Long rows go a few heads at a time, which hands a GPU's kernels other strides.
    for (const int64_t at_once : {0, 1}) {
      shape.kv_heads_at_once = at_once;
      const Tensor qkv = trial.values({tokens, (shape.heads + 2 * shape.kv_heads) * head_dim});
      const Tensor out = trial.values({tokens, shape.heads * head_dim});
      const Tensor log_sums = trial.values({shape.heads, tokens}, at::kFloat);
      form.attention(out, log_sums, qkv, rows, shape);
      if (kBackward) form.attention_backward(qkv, trial.values(out.sizes()), out, log_sums, rows, shape);
      trial.expect(kBackward ? qkv : out);
    }
  }
}

void copy_rows(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  std::vector<int32_t> backwards(tokens);
  std::iota(backwards.rbegin(), backwards.rend(), 2);
  const Tensor from = trial.values({tokens, width});
  const Tensor scattered = trial.values({tokens + 2, width});
  const Tensor widened = trial.values({tokens, width}, at::kFloat);
  form.copy_rows(scattered, trial.indices(backwards), from, {});
  form.copy_rows(widened, {}, from, trial.indices(tokens, static_cast<int32_t>(tokens)));
  trial.expect(scattered, Accuracy::kExact);
  trial.expect(widened, Accuracy::kExact);
}

void add_rows(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  constexpr int32_t kRows = 11;
  const Tensor from = trial.values({tokens, width});
  const Tensor to = trial.values({kRows, width}, at::kFloat);
  const Tensor to_rows = trial.indices(tokens, kRows);
  form.add_rows(to, to_rows, from, trial.indices(tokens, static_cast<int32_t>(tokens)));
  trial.expect(to, Accuracy::kFloat32);
}

// The loss over a vocabulary of two tiles.
struct Scored {
  Scored(Trial& trial, const Form& form, int64_t tokens, int64_t width)
      : tiles{trial.values({tokens, width}).mul(2), trial.values({tokens, width}).mul(2)},
        labels(trial.indices(tokens, static_cast<int32_t>(2 * width))),
        log_sums(trial.values({tokens}, at::kFloat).fill_(-std::numeric_limits<double>::infinity())),
        picked(trial.values({tokens}, at::kFloat)),
        rivals(trial.values({tokens}, at::kFloat)),
        totals(trial.values({tokens}, at::kFloat).add(static_cast<double>(width))) {
    form.cross_entropy_tile(log_sums, picked, tiles[0], labels, 0, rivals, totals);
    form.cross_entropy_tile(log_sums, picked, tiles[1], labels, width, rivals, totals);
  }

  std::array<Tensor, 2> tiles;
  Tensor labels;
  Tensor log_sums;
  Tensor picked;
  Tensor rivals;
  Tensor totals;
};

void cross_entropy_tile(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  const Scored scored(trial, form, tokens, width);
  trial.expect(scored.log_sums, Accuracy::kFloat32);
  trial.expect(scored.picked, Accuracy::kExact);
  trial.expect(scored.rivals, Accuracy::kExact);
  trial.expect(scored.totals, Accuracy::kFloat32);
}

// The log sums are drawn, so that a fault in the forward is not blamed on this op too.
void cross_entropy_backward(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const double cap : trial.variants().logit_caps) {
    const Tensor logits = trial.values({tokens, width});
    const Tensor log_sums = trial.values({tokens}, at::kFloat).mul(0.25).add(3);
    const Tensor weights = trial.values({tokens}, at::kFloat);
    form.cross_entropy_backward(logits, log_sums, trial.indices(tokens, static_cast<int32_t>(2 * width)), width, 0.5,
                                cap, weights);
    trial.expect(logits);
  }
}

void soft_cap(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  const Tensor x = trial.values({tokens, width});
  form.soft_cap(x, 1.5);
  trial.expect(x);
}

void convert(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  const Tensor wide = trial.values({tokens * width}, at::kFloat);
  const Tensor narrow = trial.values({tokens * width}, trial.setup().compute);
  form.convert(narrow, wide);
  trial.expect(narrow, Accuracy::kExact);
  form.convert(wide, narrow);
  trial.expect(wide, Accuracy::kExact);
}

// All forms round by the same random bits.
void accumulate(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const at::ScalarType type : trial.variants().gradients) {
    const Tensor sum = trial.values({tokens * width}, type);
    form.accumulate(sum, trial.values({tokens * width}, at::kFloat), 7, 4096);
    trial.expect(sum, Accuracy::kExact);
  }
}

void add_squares(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  for (const at::ScalarType type : trial.variants().gradients) {
    const Tensor total = trial.values({1}, at::kDouble);
    form.add_squares(total, trial.values({tokens * width}, type));
    trial.expect(total, Accuracy::kFloat32);
  }
}

template <bool kCast>
void adamw(Trial& trial, const Form& form, int64_t tokens, int64_t width) {
  const ops::AdamStep& step = kTrialStep;
  const int64_t elements = tokens * width;
  for (const at::ScalarType type : trial.variants().gradients) {
    const Tensor weights = trial.values({elements}, at::kFloat);
    const Tensor first = trial.values({elements}, at::kFloat);
    const Tensor second = trial.values({elements}, at::kFloat).add(2.5);
    const Tensor gradient = trial.values({elements}, type);
    const Tensor rounded = trial.values({elements}, trial.setup().compute == at::kHalf ? at::kHalf : at::kBFloat16);
    if (kCast && !trial.setup().reference) {
      form.adamw_and_cast(rounded, weights, first, second, gradient, step);
    } else {
      form.adamw(weights, first, second, gradient, step);
      rounded.copy_(weights);
    }
    for (const Tensor& result : {weights, first, second}) trial.expect(result, Accuracy::kFloat32);
    if (kCast) trial.expect(rounded.eq(weights.to(rounded.scalar_type())), Accuracy::kExact);
  }
}

constexpr auto kCases =
    std::to_array<OpCase>({{"matmul", matmul},
                           {"add_bias", add_bias, &Variants::bias},
                           {"bias_backward", bias_backward, &Variants::bias_backward},
                           {"norm", norm},
                           {"norm_and_copy", norm_and_copy},
                           {"norm_backward", norm_backward, &Variants::backward},
                           {"rotary", rotary, &Variants::rotary},
                           {"norm_and_rotate", norm_and_rotate<false>, &Variants::head_norms},
                           {"norm_and_rotate_backward", norm_and_rotate<true>, &Variants::head_norms_backward},
                           {"activate", activate<false>},
                           {"activate_backward", activate<true>, &Variants::backward},
                           {"dropout", dropout, &Variants::dropout},
                           {"attention", attention<false>},
                           {"attention_backward", attention<true>, &Variants::backward},
                           {"copy_rows", copy_rows},
                           {"add_rows", add_rows, &Variants::backward},
                           {"cross_entropy_tile", cross_entropy_tile, &Variants::loss},
                           {"cross_entropy_backward", cross_entropy_backward, &Variants::loss},
                           {"soft_cap", soft_cap, &Variants::soft_cap},
                           {"convert", convert},
                           {"accumulate", accumulate, &Variants::backward},
                           {"add_squares", add_squares, &Variants::backward},
                           {"adamw", adamw<false>, &Variants::backward},
                           {"adamw_and_cast", adamw<true>, &Variants::cast_update}});
static_assert(kCases.size() == sizeof(Form) / sizeof(Form::matmul), "Every op needs a case.");

}  // namespace

std::span<const OpCase> op_cases() {
  static const std::vector<OpCase> all = [] {
    std::vector<OpCase> cases;
    const auto add = [&](std::span<const OpCase> more) { cases.insert(cases.end(), more.begin(), more.end()); };
    add(kCases);
    add(delta_cases());
    add(expert_cases());
    add(packed_cases());
    return cases;
  }();
  return all;
}

}  // namespace shardfit
