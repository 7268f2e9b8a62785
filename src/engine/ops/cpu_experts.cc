// The tuned form of ops/experts.h.
#include <ATen/Parallel.h>

#include <numeric>
#include <vector>

#include "device/tiered_array.h"
#include "ops/cpu.h"
#include "ops/expert_forms.h"
#include "ops/expert_kernels.h"
#include "ops/kernels.h"

namespace shardfit::ops {
namespace cpu {
namespace {

// body(index), for items of `cost` elements each.
template <class Body>
void for_each_in(Range items, int64_t cost, const Body& body) {
  constexpr int64_t kGrain = 16384;  // The fewest elements that are worth a thread.
  at::parallel_for(items.begin, items.end, ceil_div(kGrain, cost), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

const float* floats_or_null(const Tensor& x) { return x.defined() ? x.const_data_ptr<float>() : nullptr; }

Range rows_of(const Tensor& starts, Range experts) {
  const auto* at = starts.const_data_ptr<int32_t>();
  return {at[experts.begin], at[experts.end]};
}

Range all_rows(const Tensor& x, const Tensor& starts) {
  return starts.defined() ? rows_of(starts, {0, starts.numel() - 1}) : Range{0, x.size(0)};
}

void route(const Routing& routing, const Tensor& weights, const Tensor& preference, const RouterRule& rule) {
  const fused::RouteTokens job{router_of(routing, rule), weights.data_ptr<float>(), floats_or_null(preference)};
  for_each_in({0, weights.size(0)}, rule.picks * job.router.experts, [&](int64_t token) { job.route(token); });
}

void sort_picks(const Routing& routing, const Tensor& row_weights, const Tensor& weights) {
  const std::span picks(routing.picks.const_data_ptr<int32_t>(), routing.picks.numel());
  const std::span starts(routing.starts.data_ptr<int32_t>(), routing.starts.numel());
  std::vector<int32_t> next(starts.size());
  for (const int32_t expert : picks) ++next.at(expert + 1);
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, starts.begin());

  auto* rows = routing.rows.data_ptr<int32_t>();
  auto* tokens = routing.tokens.data_ptr<int32_t>();
  auto* sorted = row_weights.data_ptr<float>();
  const auto* unsorted = weights.const_data_ptr<float>();
  const int64_t picked = weights.size(1);
  for (int64_t pick = 0; pick < std::ssize(picks); ++pick) {
    const int32_t row = rows[pick] = next[picks[pick]]++;
    tokens[row] = static_cast<int32_t>(pick / picked);
    sorted[row] = unsorted[pick];
  }
}

void route_backward(const Tensor& d_logits, const Tensor& d_row_weights, const Tensor& d_scores, const Routing& routing,
                    const RouterRule& rule) {
  const fused::RouteTokensBackward job{router_of(routing, rule), nullptr, routing.rows.const_data_ptr<int32_t>(),
                                       d_row_weights.const_data_ptr<float>(), floats_or_null(d_scores)};
  const auto convert = kernels::pair_kernels(dtype_of(d_logits), DType::kFloat32).convert;
  const Elements results(d_logits);
  const int64_t experts = d_logits.size(1);
  for_each_in({0, d_logits.size(0)}, experts, [&](int64_t token) {
    thread_local std::vector<float> wide;
    wide.resize(experts);
    job.take_back(token, [values = wide.data()](int expert, float value) { values[expert] = value; });
    convert(results.row(token), wide.data(), experts);
  });
}

void combine_picks(const Tensor& y, const Tensor& sorted, const Routing& routing) {
  const auto combine = kernels::expert_kernels(dtype_of(y)).combine;
  const Elements ys(y), terms(sorted);
  const std::span rows(routing.rows.const_data_ptr<int32_t>(), routing.rows.numel());
  const int64_t picked = routing.rows.size(1);
  const int64_t width = y.size(1);
  for_each_in({0, y.size(0)}, picked * width,
              [&](int64_t token) { combine(ys.row(token), terms[0], rows.subspan(token * picked, picked), width); });
}

void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                    double scale) {
  std::vector<Multiplication> products;
  for (int64_t expert = 0; expert < b.size(0); ++expert) {
    const Range rows = rows_of(starts, {expert, expert + 1});
    if (rows.size() > 0) products.push_back({slice(out, rows), slice(a, rows), b[expert]});
  }
  multiply_all(products, into, scale);
}

void grouped_weight_gradient(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                             double scale) {
  std::vector<Multiplication> products;
  for (int64_t expert = 0; expert < out.size(0); ++expert) {
    const Range rows = rows_of(starts, {expert, expert + 1});
    if (rows.size() > 0) products.push_back({out[expert], slice(a, rows).t(), slice(b, rows)});
    if (rows.size() == 0 && into == Into::kReplace) out[expert].zero_();
  }
  multiply_all(products, into, scale);
}

void activate_experts(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts,
                      const ExpertGate& gate) {
  const auto activate = kernels::expert_kernels(dtype_of(y)).activate;
  const fused::GateShape shape = shape_of(gate, y.size(1));
  const Elements ys(y), xs(x);
  const auto* weights = row_weights.const_data_ptr<float>();
  for_each_in(all_rows(y, starts), shape.width,
              [&](int64_t row) { activate(ys.row(row), xs.row(row), weights[row], shape); });
}

void activate_experts_backward(const Tensor& x, const Tensor& d_y, const Tensor& d_row_weights,
                               const Tensor& row_weights, const Tensor& starts, const ExpertGate& gate) {
  const auto take_back = kernels::expert_kernels(dtype_of(x)).activate_backward;
  const fused::GateShape shape = shape_of(gate, d_y.size(1));
  const Elements xs(x), d_ys(d_y);
  const auto* weights = row_weights.const_data_ptr<float>();
  auto* d_weights = d_row_weights.data_ptr<float>();
  for_each_in(all_rows(x, starts), shape.width,
              [&](int64_t row) { d_weights[row] = take_back(xs.row(row), d_ys.row(row), weights[row], shape); });
}

}  // namespace
}  // namespace cpu

const ExpertForm kCpuExperts{cpu::route,
                             cpu::sort_picks,
                             cpu::route_backward,
                             cpu::combine_picks,
                             cpu::grouped_matmul,
                             cpu::grouped_weight_gradient,
                             cpu::activate_experts,
                             cpu::activate_experts_backward};

}  // namespace shardfit::ops
