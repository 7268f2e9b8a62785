#include "ops/portable.h"

#include <ATen/ops/addcmul.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/logaddexp.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include <algorithm>
#include <array>
#include <limits>

#include "ops/dropout_noise.h"
#include "ops/private_aten.h"
#include "ops/rounding_noise.h"

namespace shardfit::ops::portable {
namespace {

// A range of the first dimension.
struct Slice {
  int64_t first;
  int64_t count;

  Tensor operator()(const Tensor& x) const { return x.narrow(0, first, count); }
  Tensor flat(const Tensor& x) const { return (*this)(x.view(-1)); }
};

std::vector<Slice> slices(int64_t rows, int64_t width = 1) {
  const int64_t step = std::max<int64_t>(1, kPortableSliceElements / width);
  std::vector<Slice> all;
  for (int64_t first = 0; first < rows; first += step) all.push_back({first, std::min(step, rows - first)});
  return all;
}

std::vector<Slice> slices(const Tensor& matrix) { return slices(matrix.size(0), matrix.size(1)); }

// to = from * factor in fp32 and in one pass, whatever the types. A scalar in host memory may join any operation.
void scale_into(Tensor to, const Tensor& from, double factor) {
  at::mul_out(to, from, at::scalar_tensor(factor, at::kFloat));
}

void add_bias(const Tensor& x, const Tensor& bias) { x.add_(bias); }

void bias_backward(const Tensor& d_bias, const Tensor& d_y) {
  for (const Slice slice : slices(d_y)) d_bias.add_(slice(d_y).sum(0, false, at::kFloat));
}

Tensor wide_gain(const Norm& norm) {
  const Tensor weight = norm.weight.to(at::kFloat);
  return norm.kind == NormKind::kRmsPlusOne ? weight.add(1) : weight;
}

// On CUDA, at::rms_norm and at::layer_norm are fused. 1 + weight would lose bits in the compute type.
void norm(const Tensor& y, const Tensor& x, const Norm& norm) {
  const int64_t width = x.size(1);
  const Tensor gain = norm.kind == NormKind::kRmsPlusOne ? wide_gain(norm) : norm.weight;
  for (const Slice slice : slices(x)) {
    const Tensor in = slice(x).to(gain.scalar_type());
    slice(y).copy_(norm.kind == NormKind::kLayer ? at::layer_norm(in, {width}, gain, norm.bias, norm.epsilon)
                                                 : at::rms_norm(in, {width}, gain, norm.epsilon));
  }
}

// ATen's fused backward is of no use here: it rounds the weight's gradient to the compute type.
void norm_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias, const Tensor& d_y, const Tensor& x,
                   const Norm& norm) {
  const Tensor gain = wide_gain(norm);
  const auto width = static_cast<double>(x.size(1));
  const auto centred = [&](const Tensor& rows) {
    return norm.kind == NormKind::kLayer ? rows.sub(rows.mean(1, true, at::kFloat)) : rows;
  };
  for (const Slice slice : slices(x)) {
    const Tensor in = centred(slice(x));
    const Tensor scale =
        at::linalg_vector_norm(in, 2, 1, true, at::kFloat).square_().div_(width).add_(norm.epsilon).rsqrt_();
    const Tensor normed = in.mul(scale);
    const Tensor products = slice(d_y).mul(normed);
    if (d_weight.defined()) d_weight.add_(products.sum(0));
    const Tensor along_x = products.mv(gain).unsqueeze(1);
    slice(d_x).addcmul_(centred(slice(d_y).mul(gain)).addcmul_(normed, along_x, -1 / width), scale);
  }
  if (d_bias.defined()) bias_backward(d_bias, d_y);
}

void rotary(const Tensor& qkv, const RotaryShape& shape, const Tensor& table, const Tensor& positions, bool inverse) {
  const int64_t half = table.size(1) / 2;
  const double direction = inverse ? -1 : 1;
  for (const Slice slice : slices(qkv)) {
    const Tensor angles = table.index_select(0, slice(positions)).view({slice.count, 1, 2, half});
    const Tensor cosine = angles.select(2, 0);
    const Tensor sine = angles.select(2, 1);
    const Tensor heads = slice(qkv).narrow(1, 0, shape.heads * shape.head_dim).unflatten(1, {shape.heads, -1});
    const Tensor rotated = heads.narrow(2, shape.first, 2 * half);
    const Tensor pairs = shape.pairs ? rotated.unflatten(2, {half, 2}).mT() : rotated.unflatten(2, {2, half});
    Tensor low = pairs.select(2, 0);
    Tensor high = pairs.select(2, 1);
    const Tensor new_low = low.mul(cosine).addcmul_(high, sine, -direction);
    at::addcmul_out(high, high.mul(cosine), low, sine, direction);
    low.copy_(new_low);
  }
}

// The columns of the query heads, or of the key heads, with their norm and its weight's gradient.
struct NormedHeads {
  int64_t first_column;
  int64_t columns;
  const Norm& norm;
  Tensor d_weight;

  Tensor of(const Tensor& x) const { return x.narrow(1, first_column, columns); }
  Tensor by_head(const Tensor& x) const { return of(x).contiguous().view({-1, norm.weight.numel()}); }
};

std::array<NormedHeads, 2> normed_heads(const HeadNorms& norms, const Tensor& d_query = {}, const Tensor& d_key = {}) {
  const int64_t d = norms.query.weight.numel();
  return {{{0, norms.query_heads * d, norms.query, d_query},
           {norms.query_heads * d, norms.key_heads * d, norms.key, d_key}}};
}

// Half as long as other slices, since the copies by head come on top of a norm's own temporaries.
std::vector<Slice> head_slices(const Tensor& raw) { return slices(raw.size(0), 2 * raw.size(1)); }

void norm_and_rotate(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                     const Tensor& positions) {
  raw.copy_(qkv.narrow(1, 0, raw.size(1)));
  for (const Slice slice : head_slices(raw)) {
    for (const NormedHeads& heads : normed_heads(norms)) {
      const Tensor x = heads.by_head(slice(raw));
      const Tensor y = x.new_empty(x.sizes());
      portable::norm(y, x, heads.norm);
      heads.of(slice(qkv)).copy_(y.view({slice.count, -1}));
    }
  }
  portable::rotary(qkv, rotation_of(norms), table, positions, /*inverse=*/false);
}

void norm_and_rotate_backward(const Tensor& d_qkv, const Tensor& d_query_weight, const Tensor& d_key_weight,
                              const Tensor& raw, const HeadNorms& norms, const Tensor& table, const Tensor& positions) {
  portable::rotary(d_qkv, rotation_of(norms), table, positions, /*inverse=*/true);
  for (const Slice slice : head_slices(raw)) {
    for (const NormedHeads& heads : normed_heads(norms, d_query_weight, d_key_weight)) {
      const Tensor x = heads.by_head(slice(raw));
      const Tensor d_x = x.new_zeros(x.sizes());
      portable::norm_backward(d_x, heads.d_weight, {}, heads.by_head(slice(d_qkv)), x, heads.norm);
      heads.of(slice(d_qkv)).copy_(d_x.view({slice.count, -1}));
    }
  }
}

const char* gelu_form(Activation f) { return f == Activation::kGelu ? "none" : "tanh"; }

Tensor activate_into(Tensor y, const Tensor& x, Activation f) {
  if (f == Activation::kQuickGelu) return y.copy_(x.to(at::kFloat).mul(kQuickGeluSlope).sigmoid_().mul_(x));
  return f == Activation::kSilu ? at::silu_out(y, x) : at::gelu_out(y, x, gelu_form(f));
}

void activate(const Tensor& y, const Tensor& x, Activation f) {
  const int64_t width = y.size(1);
  if (f == Activation::kQuickGelu) {  // It alone takes temporaries.
    for (const Slice slice : slices(y)) activate_into(slice(y), slice(x).narrow(1, 0, width), f);
  } else {
    activate_into(y, x.narrow(1, 0, width), f);
  }
  if (x.size(1) > width) y.mul_(x.narrow(1, width, width));
}

void activate_backward(const Tensor& x, const Tensor& d_y, Activation f) {
  const int64_t width = d_y.size(1);
  const bool gated = x.size(1) > width;
  for (const Slice slice : slices(d_y)) {
    Tensor gate = slice(x).narrow(1, 0, width);
    Tensor up = slice(x).slice(1, width);
    const Tensor upstream = slice(d_y);
    const Tensor value = activate_into(gate.new_empty(gate.sizes()), gate, f);
    const Tensor d_value = gated ? upstream.mul(up) : upstream;
    if (f == Activation::kSilu) {
      at::silu_backward_out(gate, d_value, gate);
    } else if (f == Activation::kQuickGelu) {  // Its slope is SiLU's, further out.
      Tensor wide = gate.to(at::kFloat).mul(kQuickGeluSlope);
      gate.copy_(at::silu_backward_out(wide, d_value.to(at::kFloat), wide));
    } else {
      at::gelu_backward_out(gate, d_value, gate, gelu_form(f));
    }
    const Tensor y = gated ? value.mul(up) : value;
    if (gated) at::mul_out(up, upstream, value);
    upstream.copy_(y);
  }
}

// In place on int32.
Tensor through_noise_rounds(const Tensor& x) {
  for (const NoiseRound round : kNoiseRounds) x.bitwise_xor_(x.bitwise_right_shift(round.shift)).mul_(round.multiplier);
  return x;
}

void dropout(const Tensor& to, const Tensor& from, const Dropout& mask, Into into) {
  if (!mask.active()) {
    into == Into::kAdd ? to.add_(from) : to.copy_(from);
    return;
  }
  const Tensor columns = count_up(0, to.size(1), to.device());
  for (const Slice slice : slices(to)) {
    const Tensor seeds = token_seeds(slice(mask.keys), mask.site).unsqueeze(1);
    const Tensor factors = dropout_factors(seeds, columns, mask.probability);
    Tensor result = slice(to);
    into == Into::kAdd ? result.addcmul_(slice(from), factors) : at::mul_out(result, slice(from), factors);
  }
}

AttentionKernel kernel_for(const Tensor& qkv, const PackedRows& rows, const AttentionShape& shape) {
  if (!qkv.is_cuda()) return AttentionKernel::kPortable;
  const bool unusual = shape.score_cap > 0 || shape.dropout.active() || !rows.prefixes.empty() || !rows.spans.empty();
  return cuda_attention_kernel(dtype_of(qkv), shape.head_dim, shape.compute_capability, unusual);
}

void attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
               const AttentionShape& shape) {
  attention_with(kernel_for(qkv, rows, shape), out, log_sums, qkv, rows, shape);
}

void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const PackedRows& rows, const AttentionShape& shape) {
  attention_backward_with(kernel_for(qkv, rows, shape), qkv, d_out, out, log_sums, rows, shape);
}

Tensor source_rows(const Tensor& from, const Tensor& from_rows, Slice slice) {
  return from_rows.defined() ? from.index_select(0, slice(from_rows)) : slice(from);
}

void copy_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  if (!to_rows.defined() && from_rows.defined() && to.scalar_type() == from.scalar_type()) {  // In one pass.
    Tensor gathered = to.narrow(0, 0, from_rows.numel());
    at::index_select_out(gathered, from, 0, from_rows);
    return;
  }
  for (const Slice slice : slices(moved_rows(to_rows, from, from_rows), to.size(1))) {
    const Tensor rows = source_rows(from, from_rows, slice);
    if (to_rows.defined()) {
      to.index_copy_(0, slice(to_rows).to(at::kLong), rows.to(to.scalar_type()));
    } else {
      slice(to).copy_(rows);
    }
  }
}

void add_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  for (const Slice slice : slices(moved_rows(to_rows, from, from_rows), to.size(1))) {
    const Tensor rows = source_rows(from, from_rows, slice);
    if (to_rows.defined()) {
      to.index_add_(0, slice(to_rows), rows.to(at::kFloat));
    } else {
      slice(to).add_(rows);
    }
  }
}

// Where each label lies in a tile. On CUDA an index out of range is fatal, so every label gets a valid column.
struct LabelColumns {
  Tensor column;  // [S,1], int64
  Tensor inside;  // [S,1], bool
};

LabelColumns label_columns(const Tensor& labels, int64_t first_id, int64_t width) {
  const Tensor offset = labels.to(at::kLong).sub_(first_id).unsqueeze(1);
  const Tensor column = offset.clamp(0, width - 1);
  return {column, column.eq(offset)};
}

void cross_entropy_tile(const Tensor& log_sums, const Tensor& picked, const Tensor& logits, const Tensor& labels,
                        int64_t first_id, const Tensor& rivals, const Tensor& totals) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Slice slice : slices(logits)) {
    const Tensor tile = slice(logits);
    // A maximum that is not finite shifts nothing, and shows in the sum instead.
    const Tensor shift = tile.amax(1).to(at::kFloat).nan_to_num_(0, 0, 0);
    Tensor sums = slice(log_sums);
    at::logaddexp_out(sums, sums, tile.sub(shift.unsqueeze(1)).exp_().sum(1).log_().add_(shift));

    const LabelColumns label = label_columns(slice(labels), first_id, logits.size(1));
    const Tensor picks = slice(picked).unsqueeze(1);
    picks.copy_(tile.gather(1, label.column).to(at::kFloat).where(label.inside, picks));
    if (!rivals.defined()) continue;

    const Tensor from_label = count_up(first_id, tile.size(1), tile.device()).ge(slice(labels).unsqueeze(1));
    const Tensor before = tile.masked_fill(from_label, -kInfinity).amax(1).to(at::kFloat);
    slice(rivals).clamp_min_(before.nextafter(before.new_full({1}, kInfinity))).clamp_min_(tile.amax(1).to(at::kFloat));
    slice(totals).add_(tile.to(at::kFloat).sum(1));
  }
}

void cross_entropy_backward(const Tensor& logits, const Tensor& log_sums, const Tensor& labels, int64_t first_id,
                            double scale, double cap, const Tensor& weights) {
  for (const Slice slice : slices(logits)) {
    const Tensor gradient = slice(logits).sub(slice(log_sums).unsqueeze(1)).exp_();
    const LabelColumns label = label_columns(slice(labels), first_id, logits.size(1));
    gradient.scatter_add_(1, label.column, label.inside.to(at::kFloat).neg_());
    if (cap > 0) gradient.addcmul_(gradient.mul(slice(logits)), slice(logits), -1 / (cap * cap));
    if (weights.defined()) gradient.mul_(slice(weights).unsqueeze(1));
    scale_into(slice(logits), gradient, scale);
  }
}

void soft_cap(const Tensor& x, double cap) {
  for (const Slice slice : slices(x.numel())) {
    scale_into(slice.flat(x), slice.flat(x).to(at::kFloat).div_(cap).tanh_(), cap);
  }
}

void convert(const Tensor& to, const Tensor& from) { to.copy_(from, /*non_blocking=*/true); }

// int32 [count], each below 2^16.
Tensor rounding_noise(std::uint32_t counter, int64_t count, at::Device device) {
  const Tensor x = count_up(0, count, device).add_(static_cast<int32_t>(counter)).mul_(kNoiseSpread);
  return through_noise_rounds(x).bitwise_right_shift_(16).bitwise_and_(0xffff);
}

void accumulate(const Tensor& to, const Tensor& from, std::uint64_t seed, int64_t first_index) {
  if (to.scalar_type() == at::kFloat) {
    to.add_(from);
    return;
  }
  for (const Slice slice : slices(to.numel())) {
    for_each_noise_run(seed, first_index + slice.first, slice.count, [&](int64_t offset, int64_t n, uint32_t counter) {
      const Slice run{slice.first + offset, n};
      const Tensor sum = run.flat(from).add(run.flat(to));
      const Tensor bits = rounding_noise(counter, n, to.device()).add_(sum.view(at::kInt)).bitwise_and_(-0x10000);
      // The noise can carry a NaN's bits over into those of zero.
      run.flat(to).copy_(sum.where(sum.isnan(), bits.view(at::kFloat)));
    });
  }
}

void add_squares(const Tensor& total, const Tensor& x) {
  for (const Slice slice : slices(x.numel())) {
    const Tensor wide = slice.flat(x).to(at::kDouble);
    total.add_(wide.dot(wide));
  }
}

// ATen's kernel takes fp32 gradients only, and would scale them in place.
void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step) {
  for (const Slice slice : slices(weights.numel())) {
    Tensor scaled = slice.flat(gradient);
    if (scaled.scalar_type() != at::kFloat) {
      scaled = scaled.to(at::kFloat).mul_(step.gradient_scale);
    } else if (step.gradient_scale != 1) {
      scaled = scaled.mul(step.gradient_scale);
    }
    private_aten::adamw(slice.flat(weights), slice.flat(first_moment), slice.flat(second_moment), scaled, step);
  }
}

}  // namespace

Tensor count_up(int64_t first, int64_t count, at::Device device) {
  return at::arange(first, first + count, at::TensorOptions(device).dtype(at::kInt));
}

Tensor token_seeds(const Tensor& keys, std::uint32_t site) {
  return through_noise_rounds(keys.bitwise_xor(wrapping_product(site_index(site), kNoiseSpread)));
}

Tensor draw(const Tensor& seeds, const Tensor& indices) {
  return through_noise_rounds(seeds.bitwise_xor(indices.mul(kNoiseSpread)));
}

Tensor dropout_factors(const Tensor& seeds, const Tensor& indices, double probability) {
  const DropRule rule = drop_rule(probability);
  return draw(seeds, indices).ge(rule.threshold).to(at::kFloat).mul_(rule.factor);
}

const Form kForm{
    .matmul = matmul,
    .add_bias = add_bias,
    .bias_backward = bias_backward,
    .norm = norm,
    .norm_backward = norm_backward,
    .rotary = rotary,
    .norm_and_rotate = norm_and_rotate,
    .norm_and_rotate_backward = norm_and_rotate_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .dropout = dropout,
    .attention = attention,
    .attention_backward = attention_backward,
    .copy_rows = copy_rows,
    .add_rows = add_rows,
    .cross_entropy_tile = cross_entropy_tile,
    .cross_entropy_backward = cross_entropy_backward,
    .soft_cap = soft_cap,
    .convert = convert,
    .accumulate = accumulate,
    .add_squares = add_squares,
    .adamw = adamw,
};

}  // namespace shardfit::ops::portable
