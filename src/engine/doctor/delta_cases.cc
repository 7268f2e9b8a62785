// The cases of the convolution, the delta rule and the gates.
#include <algorithm>
#include <array>

#include "arch/delta_net.h"
#include "arch/family.h"
#include "doctor/op_cases.h"
#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "ops/gates.h"

namespace shardfit {
namespace {

ops::PackedRows two_rows(const Trial& trial, int64_t tokens) {
  ops::PackedRows rows;
  rows.bounds = {0, 2, static_cast<int32_t>(tokens)};
  rows.device_bounds = trial.indices(rows.bounds);
  return rows;
}

ops::PackedRows one_row(int64_t tokens) { return {.bounds = {0, static_cast<int32_t>(tokens)}}; }

// The forward also goes on from a history, as in generation.
template <bool kBackward>
void convolve_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const Tensor x = trial.values({tokens, width + 8}).narrow(1, 0, width);
  const Tensor weight = trial.values({width, kConvolutionTaps});
  const Tensor y = trial.values({tokens, width});
  if constexpr (kBackward) {
    const Tensor d_weight = trial.values(weight.sizes(), at::kFloat);
    ops::convolve_backward(x, d_weight, y, weight, two_rows(trial, tokens));
    trial.expect(x.contiguous());
    trial.expect(d_weight);
  } else {
    ops::convolve(y, x, weight, two_rows(trial, tokens));
    trial.expect(y);
    ops::convolve(y, x, weight, one_row(tokens), trial.values({kConvolutionTaps - 1, width}));
    trial.expect(y);
  }
}

// The longer cases have several chunks, and the longest has Qwen3.5's heads.
template <bool kBackward>
void delta_rule_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const DeltaShape shape = width % 2 == 1 ? DeltaShape{1, 2, 10, 6}
                           : width <= 320 ? DeltaShape{1, 1, 72, 16}
                                          : DeltaShape{1, 2, 128, 128};
  const Tensor qkv = trial.values({tokens, shape.channels()});
  const Tensor out = trial.values({tokens, shape.values_width()});
  const Tensor slow = trial.values({shape.value_heads}).fill_(-4);
  const ops::DeltaGates gates{trial.values({tokens, 2 * shape.value_heads}), slow, trial.values({shape.value_heads})};
  if constexpr (kBackward) {
    const Tensor d_weights = trial.values({2, shape.value_heads}, at::kFloat);
    ops::delta_rule_backward(qkv, gates, d_weights[0], d_weights[1], out, two_rows(trial, tokens), shape);
    for (const Tensor& result : {qkv, gates.inputs, d_weights}) trial.expect(result);
  } else {
    const Tensor state = trial.values({shape.value_heads, shape.key_dim, shape.value_dim}, at::kFloat);
    ops::delta_rule(out, qkv, gates, two_rows(trial, tokens), shape);
    trial.expect(out);
    ops::delta_rule(out, qkv, gates, one_row(tokens), shape, state);
    for (const Tensor& result : {out, state}) trial.expect(result);
  }
}

template <bool kBackward>
void gated_norm_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const int64_t head_dim = width % 2 == 0 ? 128 : 21;
  const ops::Norm norm{NormKind::kRms, 1e-5, trial.values({head_dim})};
  const Tensor x = trial.values({tokens, 2 * head_dim});
  const Tensor gate = trial.values(x.sizes());
  const Tensor y = trial.values(x.sizes());
  const Tensor d_weight = trial.values({head_dim}, at::kFloat);
  kBackward ? ops::gated_norm_backward(x, gate, d_weight, y, norm) : ops::gated_norm(y, x, gate, norm);
  for (const Tensor& result : {y, x, gate, d_weight}) trial.expect(result);
}

template <bool kBackward>
void sigmoid_gate_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const Tensor x = trial.values({tokens, width});
  const Tensor gate = trial.values(x.sizes());
  const Tensor y = trial.values(x.sizes());
  kBackward ? ops::sigmoid_gate_backward(y, gate, x) : ops::sigmoid_gate(y, x, gate);
  for (const Tensor& result : {y, gate}) trial.expect(result);
}

bool has_delta_net(const OpUse& job) { return !branches_of<DeltaNetSpec>(job.spec).empty(); }
bool has_gated_attention(const OpUse& job) {
  return std::ranges::any_of(branches_of<AttentionSpec>(job.spec), &AttentionSpec::gated);
}

}  // namespace

std::span<const OpCase> delta_cases() {
  static constexpr auto kDeltaCases = std::to_array<OpCase>(
      {{"convolve", convolve_case<false>, nullptr, has_delta_net},
       {"convolve_backward", convolve_case<true>, &Variants::backward, has_delta_net},
       {"delta_rule", delta_rule_case<false>, nullptr, has_delta_net},
       {"delta_rule_backward", delta_rule_case<true>, &Variants::backward, has_delta_net},
       {"gated_norm", gated_norm_case<false>, nullptr, has_delta_net},
       {"gated_norm_backward", gated_norm_case<true>, &Variants::backward, has_delta_net},
       {"sigmoid_gate", sigmoid_gate_case<false>, nullptr, has_gated_attention},
       {"sigmoid_gate_backward", sigmoid_gate_case<true>, &Variants::backward, has_gated_attention}});
  return kDeltaCases;
}

}  // namespace shardfit
