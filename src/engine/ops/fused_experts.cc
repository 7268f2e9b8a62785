// The fused form of ops/experts.h. The host never learns how the rows fall, so each grid suits the most there can be.
#include "ops/expert_forms.h"
#include "ops/fused_launch.h"

namespace shardfit::ops {
namespace fused {
namespace {

// A token keeps a thread busy for long, so small blocks spread a short sweep over more of the card.
Grid thread_for_each_token(const Routing& routing) {
  return {blocks_for(ceil_div(routing.scores.size(0), kWarp)), kWarp};
}

const float* floats_or_null(const Tensor& x) { return static_cast<const float*>(address_or_null(x)); }

void route(const Routing& routing, const Tensor& weights, const Tensor& preference, const RouterRule& rule) {
  launch(weights, thread_for_each_token(routing),
         RouteTokens{router_of(routing, rule), weights.data_ptr<float>(), floats_or_null(preference)});
}

void sort_picks(const Routing& routing, const Tensor& row_weights, const Tensor& weights) {
  const int64_t experts = routing.starts.numel() - 1;
  const int64_t runs = ceil_div(weights.numel(), kPickRun);
  const Tensor counts = routing.picks.new_empty({(runs + 1) * experts});
  const PickRuns in{routing.picks.const_data_ptr<int32_t>(), counts.data_ptr<int32_t>(), weights.numel(), runs,
                    static_cast<int>(experts)};
  launch(weights, thread_for_each(runs * experts), CountPicks{in});
  launch(weights, thread_for_each(experts), SumPickRuns{in});
  launch(weights, thread_for_each(runs * experts),
         PlacePicks{.in = in,
                    .weights = weights.const_data_ptr<float>(),
                    .rows = routing.rows.data_ptr<int32_t>(),
                    .tokens = routing.tokens.data_ptr<int32_t>(),
                    .starts = routing.starts.data_ptr<int32_t>(),
                    .row_weights = row_weights.data_ptr<float>(),
                    .picked = static_cast<int>(weights.size(1))});
}

void route_backward(const Tensor& d_logits, const Tensor& d_row_weights, const Tensor& d_scores, const Routing& routing,
                    const RouterRule& rule) {
  launch(d_logits, thread_for_each_token(routing),
         RouteTokensBackward{router_of(routing, rule), d_logits.data_ptr(), routing.rows.const_data_ptr<int32_t>(),
                             d_row_weights.const_data_ptr<float>(), floats_or_null(d_scores)});
}

void combine_picks(const Tensor& y, const Tensor& sorted, const Routing& routing) {
  launch(y, thread_for_each_pack(y),
         CombinePicks{.y = y.data_ptr(),
                      .sorted = sorted.const_data_ptr(),
                      .rows = routing.rows.const_data_ptr<int32_t>(),
                      .tokens = y.size(0),
                      .width = y.size(1),
                      .picked = static_cast<int>(routing.rows.size(1))});
}

Grouped grouped(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into, double scale) {
  return {.out = out.data_ptr(),
          .a = a.const_data_ptr(),
          .b = b.const_data_ptr(),
          .starts = starts.const_data_ptr<int32_t>(),
          .experts = static_cast<int>(starts.numel() - 1),
          .a_width = static_cast<int>(a.size(1)),
          .columns = static_cast<int>(out.size(-1)),
          .scale = static_cast<float>(scale),
          .add = into == Into::kAdd,
          .wide = out.scalar_type() == at::kFloat};
}

Grid block_for_each_tile(int64_t tiles_down, const Tensor& out) {
  return {blocks_for(tiles_down * ceil_div(out.size(-1), kProductTile)), kMostThreads};
}

void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                    double scale) {
  launch(a, block_for_each_tile(a.size(0) / kProductTile + b.size(0), out),
         GroupedProduct{grouped(out, a, b, starts, into, scale), b.mT().is_contiguous() && b.size(1) > 1});
}

void grouped_weight_gradient(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                             double scale) {
  launch(a, block_for_each_tile(out.size(0) * ceil_div(out.size(1), kProductTile), out),
         GroupedWeightGradient{grouped(out, a, b, starts, into, scale)});
}

GatedRows gated_rows(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts,
                     const ExpertGate& gate) {
  return {.x = x.data_ptr(),
          .y = y.data_ptr(),
          .row_weights = row_weights.const_data_ptr<float>(),
          .starts = static_cast<const int*>(address_or_null(starts)),
          .rows = y.size(0),
          .experts = starts.defined() ? static_cast<int>(starts.numel() - 1) : 0,
          .shape = shape_of(gate, y.size(1))};
}

void activate_experts(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts,
                      const ExpertGate& gate) {
  launch(y, thread_for_each_pack(y), ActivateExperts{gated_rows(y, x, row_weights, starts, gate)});
}

void activate_experts_backward(const Tensor& x, const Tensor& d_y, const Tensor& d_row_weights,
                               const Tensor& row_weights, const Tensor& starts, const ExpertGate& gate) {
  launch(x, block_for_each_row(d_y),
         ActivateExpertsBackward{gated_rows(d_y, x, row_weights, starts, gate), d_row_weights.data_ptr<float>()});
}

}  // namespace
}  // namespace fused

const ExpertForm kFusedExperts{fused::route,
                               fused::sort_picks,
                               fused::route_backward,
                               fused::combine_picks,
                               fused::grouped_matmul,
                               fused::grouped_weight_gradient,
                               fused::activate_experts,
                               fused::activate_experts_backward};

}  // namespace shardfit::ops
