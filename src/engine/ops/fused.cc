#include "ops/fused.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "ops/dropout_noise.h"
#include "ops/fused_arguments.h"
#include "ops/fused_launch.h"
#include "ops/portable.h"

namespace shardfit::ops::fused {
namespace {

Gpu* installed_gpu = nullptr;
Form installed_form;

// Whether each op outside Form that has been called is still on.
std::map<std::string, bool, std::less<>> called_ops;
std::mutex called_ops_mutex;

static_assert(kNoiseRounds.size() == 2);
constexpr Hash kHash{kNoiseSpread,
                     {kNoiseRounds[0].shift, kNoiseRounds[1].shift},
                     {kNoiseRounds[0].multiplier, kNoiseRounds[1].multiplier}};

Grid flat_grid(int64_t elements) { return thread_for_each(ceil_div(elements, kFlatPack)); }

// ---- The ops. Temporaries come from ATen's allocator, which reuses memory only in the order of the calling stream.

float gain_offset(const Norm& norm) { return norm.kind == NormKind::kRmsPlusOne ? 1 : 0; }

NormInput input_of(const Tensor& x, const Norm& norm) {
  return {.x = x.const_data_ptr(),
          .weight = norm.weight.const_data_ptr(),
          .bias = address_or_null(norm.bias),
          .rows = x.size(0),
          .width = x.size(1),
          .epsilon = static_cast<float>(norm.epsilon),
          .gain_offset = gain_offset(norm)};
}

void norm_and_copy(const Tensor& y, const Tensor& copy, const Tensor& x, const Norm& norm) {
  launch(x, block_for_each_row(x), NormRows{.in = input_of(x, norm), .y = y.data_ptr(), .copy = address_or_null(copy)});
}

void norm(const Tensor& y, const Tensor& x, const Norm& norm) { fused::norm_and_copy(y, Tensor(), x, norm); }

// The rows are summed in bands, and then the bands: a fixed order, where atomics would have none.
void add_norm_weight_gradient(const Tensor& d_weight, const Tensor& d_y, const Tensor& x, const Tensor& moments) {
  constexpr int64_t kThreads = 1 << 17;  // Enough for any card, and at most 4 MiB of sums.
  constexpr int64_t kFewestRows = 8;
  const int64_t packs = packs_in(x.size(1), x);
  const int64_t bands = std::clamp<int64_t>(kThreads / packs, 1, ceil_div(x.size(0), kFewestRows));
  const Tensor sums = d_weight.new_empty({bands, x.size(1)});
  launch(x, thread_for_each(bands * packs),
         NormWeightSums{.sums = sums.data_ptr<float>(),
                        .d_y = d_y.const_data_ptr(),
                        .x = x.const_data_ptr(),
                        .moments = moments.const_data_ptr<float>(),
                        .rows = x.size(0),
                        .width = x.size(1),
                        .bands = bands});
  d_weight.add_(sums.sum(0));
}

void norm_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias, const Tensor& d_y, const Tensor& x,
                   const Norm& norm) {
  const Tensor moments = d_weight.defined() ? d_weight.new_empty({x.size(0), 2}) : Tensor();
  launch(x, block_for_each_row(x),
         NormRowsBackward{.in = input_of(x, norm),
                          .d_x = d_x.data_ptr(),
                          .d_y = d_y.const_data_ptr(),
                          .moments = static_cast<float*>(address_or_null(moments))});
  if (d_weight.defined()) add_norm_weight_gradient(d_weight, d_y, x, moments);
  if (d_bias.defined()) portable::kForm.bias_backward(d_bias, d_y);
}

void rotary(const Tensor& qkv, const RotaryShape& shape, const Tensor& table, const Tensor& positions, bool inverse) {
  const int64_t pairs = table.size(1) / 2;
  launch(qkv, thread_for_each(qkv.size(0) * shape.heads * packs_in(pairs, qkv)),
         Rotate{.first = static_cast<char*>(qkv.data_ptr()) + shape.first * qkv.element_size(),
                .table = table.const_data_ptr<float>(),
                .positions = positions.const_data_ptr<int32_t>(),
                .tokens = qkv.size(0),
                .token_stride = qkv.size(1),
                .heads = shape.heads,
                .head_dim = shape.head_dim,
                .pairs = pairs,
                .direction = inverse ? -1.0F : 1.0F,
                .adjacent = shape.pairs});
}

HeadInput input_of(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                   const Tensor& positions) {
  const int64_t pairs = norms.query.weight.numel() / 2;
  return {.qkv = qkv.data_ptr(),
          .raw = raw.data_ptr(),
          .query_weight = norms.query.weight.const_data_ptr(),
          .key_weight = norms.key.weight.const_data_ptr(),
          .table = table.size(1) == 2 * pairs ? table.const_data_ptr<float>() : nullptr,
          .positions = positions.const_data_ptr<int32_t>(),
          .tokens = qkv.size(0),
          .token_stride = qkv.size(1),
          .query_heads = norms.query_heads,
          .heads = norms.query_heads + norms.key_heads,
          .pairs = pairs,
          .team = static_cast<int>(std::bit_ceil(static_cast<unsigned>(packs_in(pairs, qkv)))),
          .epsilon = static_cast<float>(norms.query.epsilon),
          .gain_offset = gain_offset(norms.query)};
}

Grid team_for_each_head(const HeadInput& in) { return thread_for_each(in.tokens * in.heads * in.team); }

// A head of over 1,024 bytes does not fit a warp, and takes the portable form.
void norm_and_rotate(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                     const Tensor& positions) {
  const HeadInput in = input_of(qkv, raw, norms, table, positions);
  if (in.team > kWarp) return portable::kForm.norm_and_rotate(qkv, raw, norms, table, positions);
  launch(qkv, team_for_each_head(in), NormAndRotate{in});
  if (in.table == nullptr) fused::rotary(qkv, rotation_of(norms), table, positions, /*inverse=*/false);
}

void norm_and_rotate_backward(const Tensor& d_qkv, const Tensor& d_query_weight, const Tensor& d_key_weight,
                              const Tensor& raw, const HeadNorms& norms, const Tensor& table, const Tensor& positions) {
  const HeadInput in = input_of(d_qkv, raw, norms, table, positions);
  if (in.team > kWarp) {
    return portable::kForm.norm_and_rotate_backward(d_qkv, d_query_weight, d_key_weight, raw, norms, table, positions);
  }
  if (in.table == nullptr) fused::rotary(d_qkv, rotation_of(norms), table, positions, /*inverse=*/true);
  Grid grid = team_for_each_head(in);
  if (!d_query_weight.defined() && !d_key_weight.defined()) return launch(d_qkv, grid, NormAndRotateBackward{in});
  constexpr int kMostBlocks = 512;  // Enough for any card, and at most 16 MiB of sums.
  grid.blocks = std::min(grid.blocks, kMostBlocks);
  const Tensor sums = table.new_empty({grid.blocks * grid.threads / kWarp, 2, 2 * in.pairs});
  launch(d_qkv, grid, NormAndRotateBackward{in, sums.data_ptr<float>()});
  const Tensor totals = sums.sum(0);
  if (d_query_weight.defined()) d_query_weight.add_(totals[0]);
  if (d_key_weight.defined()) d_key_weight.add_(totals[1]);
}

ActivationShape shape_of(const Tensor& y, const Tensor& x, Activation f) {
  return {.rows = y.size(0), .width = y.size(1), .gated = x.size(1) > y.size(1), .curve = static_cast<Curve>(f)};
}

void activate(const Tensor& y, const Tensor& x, Activation f) {
  launch(y, thread_for_each_pack(y), Activate{.y = y.data_ptr(), .x = x.const_data_ptr(), .shape = shape_of(y, x, f)});
}

void activate_backward(const Tensor& x, const Tensor& d_y, Activation f) {
  launch(x, thread_for_each_pack(d_y),
         ActivateBackward{.x = x.data_ptr(), .d_y = d_y.data_ptr(), .shape = shape_of(d_y, x, f)});
}

void dropout(const Tensor& to, const Tensor& from, const Dropout& mask, Into into) {
  if (!mask.active()) return portable::kForm.dropout(to, from, mask, into);
  const DropRule rule = drop_rule(mask.probability);
  launch(to, thread_for_each_pack(to),
         Drop{.to = to.data_ptr(),
              .from = from.const_data_ptr(),
              .keys = mask.keys.const_data_ptr<int32_t>(),
              .rows = to.size(0),
              .width = to.size(1),
              .hash = kHash,
              .site_index = site_index(mask.site),
              .threshold = rule.threshold,
              .factor = rule.factor,
              .add = into == Into::kAdd});
}

void cross_entropy_tile(const Tensor& log_sums, const Tensor& picked, const Tensor& logits, const Tensor& labels,
                        int64_t first_id, const Tensor& rivals, const Tensor& totals) {
  launch(logits, block_for_each_row(logits),
         FoldLogSums{.log_sums = log_sums.data_ptr<float>(),
                     .picked = picked.data_ptr<float>(),
                     .rivals = rivals.defined() ? rivals.data_ptr<float>() : nullptr,
                     .totals = totals.defined() ? totals.data_ptr<float>() : nullptr,
                     .logits = logits.const_data_ptr(),
                     .labels = labels.const_data_ptr<int32_t>(),
                     .rows = logits.size(0),
                     .width = logits.size(1),
                     .first_id = first_id});
}

void cross_entropy_backward(const Tensor& logits, const Tensor& log_sums, const Tensor& labels, int64_t first_id,
                            double scale, double cap, const Tensor& weights) {
  launch(logits, thread_for_each_pack(logits),
         LogitGradients{.logits = logits.data_ptr(),
                        .log_sums = log_sums.const_data_ptr<float>(),
                        .weights = weights.defined() ? weights.const_data_ptr<float>() : nullptr,
                        .labels = labels.const_data_ptr<int32_t>(),
                        .rows = logits.size(0),
                        .width = logits.size(1),
                        .first_id = first_id,
                        .scale = static_cast<float>(scale),
                        .inverse_cap = cap > 0 ? static_cast<float>(1 / cap) : 0});
}

void soft_cap(const Tensor& x, double cap) {
  launch(x, thread_for_each(packs_in(x.numel(), x)),
         SoftCap{.x = x.data_ptr(), .count = x.numel(), .cap = static_cast<float>(cap)});
}

void accumulate(const Tensor& to, const Tensor& from, std::uint64_t seed, int64_t first_index) {
  if (to.scalar_type() == at::kFloat) return portable::kForm.accumulate(to, from, seed, first_index);
  for_each_noise_run(seed, first_index, to.numel(), [&](int64_t offset, int64_t count, std::uint32_t counter) {
    launch(to, flat_grid(count),
           AddStochastically{.to = to.data_ptr<at::BFloat16>() + offset,
                             .from = from.const_data_ptr<float>() + offset,
                             .count = count,
                             .hash = kHash,
                             .first_counter = counter});
  });
}

void add_squares(const Tensor& total, const Tensor& x) {
  const Grid grid = flat_grid(x.numel());
  const Tensor sums = total.new_empty({grid.blocks});
  launch(x, grid, SumSquares{.sums = sums.data_ptr<double>(), .x = x.const_data_ptr(), .count = x.numel()});
  total.add_(sums.sum());
}

void adamw_and_cast(const Tensor& rounded, const Tensor& weights, const Tensor& first_moment,
                    const Tensor& second_moment, const Tensor& gradient, const AdamStep& step) {
  const bool to_fp16 = rounded.defined() && rounded.scalar_type() == at::kHalf;
  launch(gradient, flat_grid(weights.numel()),
         AdamW{.weights = weights.data_ptr<float>(),
               .first_moment = first_moment.data_ptr<float>(),
               .second_moment = second_moment.data_ptr<float>(),
               .gradient = gradient.const_data_ptr(),
               .as_bf16 = to_fp16 ? nullptr : address_or_null(rounded),
               .as_fp16 = to_fp16 ? rounded.data_ptr() : nullptr,
               .count = weights.numel(),
               .factors = factors_of(step)});
}

void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step) {
  fused::adamw_and_cast(Tensor(), weights, first_moment, second_moment, gradient, step);
}

// ---- The switches

// Returns whether the op was on.
template <auto Member, auto Function>
bool turn(bool on) {
  const bool was_on = installed_form.*Member == Function;
  installed_form.*Member = on ? Function : portable::kForm.*Member;
  return was_on;
}

struct Switch {
  std::string_view op;
  bool (*turn)(bool on);
};

constexpr std::array kSwitches{
    Switch{"norm", turn<&Form::norm, norm>},
    Switch{"norm_and_copy", turn<&Form::norm_and_copy, norm_and_copy>},
    Switch{"norm_backward", turn<&Form::norm_backward, norm_backward>},
    Switch{"rotary", turn<&Form::rotary, rotary>},
    Switch{"norm_and_rotate", turn<&Form::norm_and_rotate, norm_and_rotate>},
    Switch{"norm_and_rotate_backward", turn<&Form::norm_and_rotate_backward, norm_and_rotate_backward>},
    Switch{"activate", turn<&Form::activate, activate>},
    Switch{"activate_backward", turn<&Form::activate_backward, activate_backward>},
    Switch{"dropout", turn<&Form::dropout, dropout>},
    Switch{"cross_entropy_tile", turn<&Form::cross_entropy_tile, cross_entropy_tile>},
    Switch{"cross_entropy_backward", turn<&Form::cross_entropy_backward, cross_entropy_backward>},
    Switch{"soft_cap", turn<&Form::soft_cap, soft_cap>},
    Switch{"accumulate", turn<&Form::accumulate, accumulate>},
    Switch{"add_squares", turn<&Form::add_squares, add_squares>},
    Switch{"adamw", turn<&Form::adamw, adamw>},
    Switch{"adamw_and_cast", turn<&Form::adamw_and_cast, adamw_and_cast>},
};

}  // namespace

void install(Gpu* gpu) {
  installed_gpu = gpu;
  installed_form = portable::kForm;
  called_ops.clear();
  for (const Switch& each : kSwitches) each.turn(true);
}

Gpu& gpu() { return *installed_gpu; }

bool is_on(std::string_view op) {
  const std::lock_guard lock(called_ops_mutex);
  const auto found = called_ops.find(op);
  return found != called_ops.end() ? found->second : called_ops.emplace(op, true).second;
}

bool switch_off(std::string_view op) {
  if (const auto called = called_ops.find(op); called != called_ops.end()) return std::exchange(called->second, false);
  const auto* found = std::ranges::find(kSwitches, op, &Switch::op);
  return installed_gpu != nullptr && found != kSwitches.end() && found->turn(false);
}

const Form* form_on(at::Device device) {
  const DeviceKind kind = device.is_cpu() ? DeviceKind::kCpu : DeviceKind::kCuda;
  return installed_gpu != nullptr && installed_gpu->memory() == kind ? &installed_form : nullptr;
}

}  // namespace shardfit::ops::fused
