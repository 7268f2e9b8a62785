#include "ops/private_aten.h"

#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "ops/form.h"

namespace shardfit::ops::private_aten {
namespace {

constexpr double kNoDropout = 0;

// Efficient attention's names for no mask, and for a causal one from the top left.
int64_t mask_of(const AttentionShape& shape) { return shape.both_ways ? 0 : 1; }

// An upper bound serves. Never 1, for which FlashAttention takes a path meant for decoding, with another layout.
int64_t longest_row(const PackedRows& rows) {
  int32_t longest = 2;
  for (std::size_t i = 1; i < rows.bounds.size(); ++i) longest = std::max(longest, rows.bounds[i] - rows.bounds[i - 1]);
  return longest;
}

// The window, if it hides any key. It counts the query itself, as efficient attention does.
std::optional<int64_t> window_within(int64_t tokens, const AttentionShape& shape) {
  return shape.window > 0 && shape.window < tokens ? std::optional(shape.window) : std::nullopt;
}

// FlashAttention counts the keys on either side of the query.
struct Sides {
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

Sides sides_within(int64_t tokens, const AttentionShape& shape) {
  return window_within(tokens, shape) ? Sides{shape.window - 1, 0} : Sides{};
}

}  // namespace

Attended flash_attention(const Heads& in, const PackedRows& rows, const AttentionShape& shape) {
  const int64_t longest = longest_row(rows);
  const Sides sides = sides_within(longest, shape);
  const auto results = at::_flash_attention_forward(
      in.q, in.k, in.v, rows.device_bounds, rows.device_bounds, longest, longest, kNoDropout,
      /*is_causal=*/!shape.both_ways, /*return_debug_mask=*/false, score_scale(shape), sides.left, sides.right);
  return {std::get<0>(results), std::get<1>(results)};
}

Heads flash_attention_backward(const Heads& in, const Attended& forward, const Tensor& d_out, const PackedRows& rows,
                               const AttentionShape& shape) {
  const int64_t longest = longest_row(rows);
  const Sides sides = sides_within(longest, shape);
  const Tensor unread_rng_state = in.q.new_empty({2}, at::kUInt64);
  // The kernel assumes that log_sums is contiguous, and does not check. The operator would copy the other two anyway.
  const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
      d_out.contiguous(), in.q, in.k, in.v, forward.out.contiguous(), forward.log_sums.contiguous(), rows.device_bounds,
      rows.device_bounds, longest, longest, kNoDropout, /*is_causal=*/!shape.both_ways, unread_rng_state,
      /*unused=*/unread_rng_state, score_scale(shape), sides.left, sides.right);
  return {d_q, d_k, d_v};
}

Attended efficient_attention(const Heads& in, const AttentionShape& shape) {
  const auto results = at::_efficient_attention_forward(
      in.q.unsqueeze(0), in.k.unsqueeze(0), in.v.unsqueeze(0), /*bias=*/{}, /*cu_seqlens_q=*/{}, /*cu_seqlens_k=*/{},
      /*max_seqlen_q=*/{}, /*max_seqlen_k=*/{}, kNoDropout, mask_of(shape), /*compute_log_sumexp=*/true,
      score_scale(shape), /*seqlen_k=*/{}, window_within(in.q.size(0), shape));
  return {std::get<0>(results).squeeze(0), std::get<1>(results).squeeze(0).narrow(1, 0, in.q.size(0))};
}

Heads efficient_attention_backward(const Heads& in, const Attended& forward, const Tensor& d_out,
                                   const AttentionShape& shape) {
  const int64_t tokens = in.q.size(0);
  // The kernel reads log_sums in blocks of 32. Infinity gives the queries past the end a probability of 0.
  const Tensor padded =
      forward.log_sums.new_full({1, in.q.size(1), round_up(tokens, 32)}, std::numeric_limits<float>::infinity());
  padded.squeeze(0).narrow(1, 0, tokens).copy_(forward.log_sums);
  const Tensor unread_seed = at::scalar_tensor(0, at::kLong);
  // The kernel assumes that `out` is contiguous, and does not check.
  const auto results = at::_efficient_attention_backward(
      d_out.contiguous().unsqueeze(0), in.q.unsqueeze(0), in.k.unsqueeze(0), in.v.unsqueeze(0), /*bias=*/{},
      forward.out.contiguous().unsqueeze(0), /*cu_seqlens_q=*/{}, /*cu_seqlens_k=*/{}, tokens, tokens, padded,
      kNoDropout, unread_seed, /*philox_offset=*/unread_seed, mask_of(shape), /*bias_requires_grad=*/false,
      score_scale(shape), /*num_splits_key=*/{}, window_within(tokens, shape));
  return {std::get<0>(results).squeeze(0), std::get<1>(results).squeeze(0), std::get<2>(results).squeeze(0)};
}

void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step) {
  // The kernel reads the step's bytes as a float on the device, whatever its type.
  const Tensor steps = weights.new_full({}, static_cast<double>(step.step));
  at::_fused_adamw_({weights}, {gradient}, {first_moment}, {second_moment}, /*max_exp_avg_sqs=*/{}, {steps},
                    step.learning_rate, step.beta1, step.beta2, step.weight_decay, step.epsilon, /*amsgrad=*/false,
                    /*maximize=*/false);
}

}  // namespace shardfit::ops::private_aten
