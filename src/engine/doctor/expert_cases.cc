// The cases of ops/experts.h and ops/sinks.h.
#include <array>

#include "arch/experts.h"
#include "arch/family.h"
#include "doctor/op_cases.h"
#include "ops/experts.h"
#include "ops/sinks.h"

namespace shardfit {
namespace {

constexpr int32_t kExperts = 12;
constexpr std::array kRouterRules = {
    RouterRule{.picks = 3}, RouterRule{.picks = 3, .normalize = false},
    RouterRule{.picks = 3, .sigmoid = true, .scale = 2.5, .clusters = 3, .open_clusters = 2}};
constexpr std::array kExpertGates = {ExpertGate{},
                                     ExpertGate{.sharpness = 1.702, .limit = 1.5, .up_offset = 1, .interleaved = true}};

// With any picks, which are not yet sorted.
ops::Routing some_routing(Trial& trial, int64_t tokens) {
  std::vector<int32_t> picks(3 * tokens);
  std::vector<int32_t> rows(picks.size());
  for (int32_t i = 0; i < std::ssize(picks); ++i) {
    picks[i] = (i / 3 * (i / 3) + i % 3 * 2) % kExperts;
    rows[i] = static_cast<int32_t>(picks.size()) - 1 - i;
  }
  return {trial.values({tokens, kExperts}, at::kFloat), trial.indices(picks).view({tokens, 3}),
          trial.indices(rows).view({tokens, 3}), trial.indices(3 * tokens, 1), trial.indices(kExperts + 1, 1)};
}

// Three experts, of which the second has no rows. The first and the last row are not theirs.
Tensor some_starts(const Trial& trial, int64_t rows) {
  return trial.indices({1, 6, 6, static_cast<int32_t>(rows) - 1});
}

void route_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t /*width*/) {
  for (const RouterRule& rule : kRouterRules) {
    const ops::Routing routing = some_routing(trial, tokens);
    const Tensor weights = trial.values({tokens, rule.picks}, at::kFloat);
    ops::route(routing, weights, rule.sigmoid ? trial.values({kExperts}, at::kFloat) : Tensor(), rule);
    trial.expect(routing.picks, Accuracy::kExact);
    trial.expect(routing.scores, Accuracy::kFloat32);
    trial.expect(weights, Accuracy::kFloat32);
  }
}

void sort_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const ops::Routing routing = some_routing(trial, tokens + width);
  const Tensor row_weights = trial.values({routing.picks.numel()}, at::kFloat);
  ops::sort_picks(routing, row_weights, trial.values(routing.picks.sizes(), at::kFloat));
  for (const Tensor& result : {routing.rows, routing.tokens, routing.starts, row_weights}) {
    trial.expect(result, Accuracy::kExact);
  }
}

void route_backward_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t /*width*/) {
  for (const RouterRule& rule : kRouterRules) {
    const ops::Routing routing = some_routing(trial, tokens);
    routing.scores.copy_(routing.scores.softmax(1));
    const Tensor d_logits = trial.values({tokens, kExperts});
    const Tensor d_row_weights = trial.values({3 * tokens}, at::kFloat);
    ops::route_backward(d_logits, d_row_weights, trial.values({kExperts}, at::kFloat), routing, rule);
    trial.expect(d_logits);
  }
}

void combine_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const Tensor y = trial.values({tokens, width});
  const Tensor sorted = trial.values({3 * tokens, width});
  ops::combine_picks(y, sorted, some_routing(trial, tokens));
  trial.expect(y);
}

void grouped_matmul_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const int64_t outputs = width / 4;
  const Tensor x = trial.values({tokens, width});
  const Tensor y = trial.values({tokens, outputs});
  const Tensor d_x = trial.values({tokens, width});
  const Tensor weights = trial.values({3, outputs, width});
  ops::grouped_matmul(d_x, y, weights, some_starts(trial, tokens), ops::Into::kAdd, 0.5);
  ops::grouped_matmul(y, x, weights.mT(), some_starts(trial, tokens), ops::Into::kReplace);
  trial.expect(y);
  trial.expect(d_x);
}

void grouped_gradient_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  for (const ops::Into into : {ops::Into::kReplace, ops::Into::kAdd}) {
    const Tensor d_weights = trial.values({3, 24, width}, at::kFloat);
    const Tensor d_y = trial.values({tokens, 24});
    ops::grouped_weight_gradient(d_weights, d_y, trial.values({tokens, width}), some_starts(trial, tokens), into);
    trial.expect(d_weights);
  }
}

template <bool kBackward>
void expert_gate_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  for (const ExpertGate& gate : kExpertGates) {
    const Tensor x = trial.values({tokens, 2 * width});
    const Tensor y = trial.values({tokens, width});
    const Tensor weights = trial.values({tokens}, at::kFloat);
    const Tensor d_weights = trial.values({tokens}, at::kFloat);
    if constexpr (kBackward) {
      ops::activate_experts_backward(x, y, d_weights, weights, some_starts(trial, tokens), gate);
    } else {
      ops::activate_experts(y, x, weights, some_starts(trial, tokens), gate);
    }
    for (const Tensor& result : {x, y, d_weights}) trial.expect(result);
  }
}

template <bool kBackward>
void sinks_case(Trial& trial, const ops::Form& /*form*/, int64_t tokens, int64_t width) {
  const Tensor out = trial.values({tokens, 3 * width});
  const Tensor log_sums = trial.values({3, tokens}, at::kFloat);
  const Tensor sinks = trial.values({3});
  const Tensor d_sinks = trial.values({3}, at::kFloat);
  if constexpr (kBackward) {
    ops::sinks_backward(d_sinks, trial.values(out.sizes()), out, log_sums, sinks);
  } else {
    ops::add_sinks(out, log_sums, sinks);
  }
  trial.expect(out);
  trial.expect(log_sums, Accuracy::kFloat32);
  trial.expect(d_sinks, Accuracy::kFloat32);
}

bool uses_experts(const OpUse& job) { return !branches_of<ExpertsSpec>(job.spec).empty(); }

bool uses_sinks(const OpUse& job) {
  return std::ranges::any_of(branches_of<AttentionSpec>(job.spec),
                             [](const auto* each) { return !each->sinks.empty(); });
}

constexpr auto kExpertCases =
    std::to_array<OpCase>({{"route", route_case, nullptr, uses_experts},
                           {"sort_picks", sort_case, nullptr, uses_experts},
                           {"route_backward", route_backward_case, &Variants::backward, uses_experts},
                           {"combine_picks", combine_case, nullptr, uses_experts},
                           {"grouped_matmul", grouped_matmul_case, nullptr, uses_experts},
                           {"grouped_weight_gradient", grouped_gradient_case, &Variants::backward, uses_experts},
                           {"activate_experts", expert_gate_case<false>, nullptr, uses_experts},
                           {"activate_experts_backward", expert_gate_case<true>, &Variants::backward, uses_experts},
                           {"add_sinks", sinks_case<false>, nullptr, uses_sinks},
                           {"sinks_backward", sinks_case<true>, &Variants::backward, uses_sinks}});

}  // namespace

std::span<const OpCase> expert_cases() { return kExpertCases; }

}  // namespace shardfit
