#include "ops/experts.h"

#include "base/error.h"
#include "ops/dispatch.h"
#include "ops/expert_forms.h"

namespace shardfit::ops {
namespace {

const ExpertForm& form_for(const char* op, Operands operands) {
  const FormKind kind = switched_form_kind(op, operands);
  return kind == FormKind::kPortable ? kPortableExperts : kind == FormKind::kCpu ? kCpuExperts : kFusedExperts;
}

void check_scores(const Routing& routing, const RouterRule& rule) {
  SHARDFIT_ASSERT(is_matrix(routing.scores) && has_type(routing.scores, {at::kFloat}));
  SHARDFIT_ASSERT(is(routing.picks, at::kInt, {routing.scores.size(0), rule.picks}));
  const int64_t experts = routing.scores.size(1);
  SHARDFIT_ASSERT(rule.open_clusters >= 1 && rule.open_clusters <= rule.clusters);
  SHARDFIT_ASSERT(rule.clusters <= kMaxExpertClusters && experts % rule.clusters == 0);
  SHARDFIT_ASSERT(rule.clusters == 1 || experts >= 2 * rule.clusters);
  SHARDFIT_ASSERT(rule.picks >= 1 && rule.picks <= experts / rule.clusters * rule.open_clusters);
}

void check_gate(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts) {
  SHARDFIT_ASSERT(is_matrix(y) && is(x, y.scalar_type(), {y.size(0), 2 * y.size(1)}));
  SHARDFIT_ASSERT(is(row_weights, at::kFloat, {y.size(0)}));
  SHARDFIT_ASSERT(!starts.defined() || (is(starts, at::kInt, {starts.numel()}) && starts.numel() > 1));
}

}  // namespace

fused::Router router_of(const Routing& routing, const RouterRule& rule) {
  return {.scores = routing.scores.data_ptr<float>(),
          .picks = routing.picks.data_ptr<int32_t>(),
          .tokens = routing.scores.size(0),
          .experts = static_cast<int>(routing.scores.size(1)),
          .picked = static_cast<int>(rule.picks),
          .clusters = static_cast<int>(rule.clusters),
          .open_clusters = static_cast<int>(rule.open_clusters),
          .scale = static_cast<float>(rule.scale),
          .sigmoid = rule.sigmoid,
          .normalize = rule.normalize};
}

fused::GateShape shape_of(const ExpertGate& gate, int64_t width) {
  return {.width = width,
          .sharpness = static_cast<float>(gate.sharpness),
          .limit = static_cast<float>(gate.limit),
          .up_offset = static_cast<float>(gate.up_offset),
          .interleaved = gate.interleaved};
}

void route(const Routing& routing, const Tensor& weights, const Tensor& preference, const RouterRule& rule) {
  const ExpertForm& form = form_for("route", {&routing.scores, &routing.picks, &weights, &preference});
  check_scores(routing, rule);
  SHARDFIT_ASSERT(is(weights, at::kFloat, routing.picks.sizes()));
  SHARDFIT_ASSERT(!preference.defined() || (rule.sigmoid && is(preference, at::kFloat, {routing.scores.size(1)})));
  if (weights.numel() > 0) form.route(routing, weights, preference, rule);
}

void sort_picks(const Routing& routing, const Tensor& row_weights, const Tensor& weights) {
  const ExpertForm& form =
      form_for("sort_picks", {&routing.starts, &routing.picks, &routing.rows, &routing.tokens, &row_weights, &weights});
  SHARDFIT_ASSERT(is_matrix(weights) && has_type(weights, {at::kFloat}) &&
                  is(routing.picks, at::kInt, weights.sizes()));
  SHARDFIT_ASSERT(is_like(routing.rows, routing.picks) && is(routing.starts, at::kInt, {routing.starts.numel()}));
  SHARDFIT_ASSERT(is(routing.tokens, at::kInt, {weights.numel()}) && is(row_weights, at::kFloat, {weights.numel()}));
  if (weights.numel() > 0) return form.sort_picks(routing, row_weights, weights);
  routing.starts.zero_();
}

void route_backward(const Tensor& d_logits, const Tensor& d_row_weights, const Tensor& d_scores, const Routing& routing,
                    const RouterRule& rule) {
  const ExpertForm& form = form_for(
      "route_backward", {&d_logits, &d_row_weights, &d_scores, &routing.scores, &routing.picks, &routing.rows});
  check_scores(routing, rule);
  SHARDFIT_ASSERT(is_matrix(d_logits) && d_logits.sizes() == routing.scores.sizes());
  SHARDFIT_ASSERT(is_like(routing.rows, routing.picks) && is(d_row_weights, at::kFloat, {routing.picks.numel()}));
  SHARDFIT_ASSERT(!d_scores.defined() || is(d_scores, at::kFloat, {d_logits.size(1)}));
  if (d_logits.numel() > 0) form.route_backward(d_logits, d_row_weights, d_scores, routing, rule);
}

void combine_picks(const Tensor& y, const Tensor& sorted, const Routing& routing) {
  const ExpertForm& form = form_for("combine_picks", {&y, &sorted, &routing.rows});
  SHARDFIT_ASSERT(is_matrix(y) && is(routing.rows, at::kInt, {y.size(0), routing.rows.size(1)}));
  SHARDFIT_ASSERT(is(sorted, y.scalar_type(), {routing.rows.numel(), y.size(1)}));
  if (y.numel() > 0) form.combine_picks(y, sorted, routing);
}

void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                    double scale) {
  const ExpertForm& form = form_for("grouped_matmul", {&out, &a, &b, &starts});
  SHARDFIT_ASSERT(is_matrix(out) && is_matrix(a) && has_type(out, {a.scalar_type(), at::kFloat}));
  SHARDFIT_ASSERT(has_type(b, {a.scalar_type()}) && b.dim() == 3 && b.numel() > 0);
  SHARDFIT_ASSERT(b.is_contiguous() || b.mT().is_contiguous());
  SHARDFIT_ASSERT(out.size(0) == a.size(0) && a.size(1) == b.size(1) && out.size(1) == b.size(2));
  SHARDFIT_ASSERT(is(starts, at::kInt, {b.size(0) + 1}));
  if (out.numel() > 0) form.grouped_matmul(out, a, b, starts, into, scale);
}

void grouped_weight_gradient(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                             double scale) {
  const ExpertForm& form = form_for("grouped_weight_gradient", {&out, &a, &b, &starts});
  SHARDFIT_ASSERT(is_matrix(a) && is(b, a.scalar_type(), {a.size(0), b.size(1)}));
  SHARDFIT_ASSERT(is(out, at::kFloat, {out.size(0), a.size(1), b.size(1)}) && out.numel() > 0);
  SHARDFIT_ASSERT(is(starts, at::kInt, {out.size(0) + 1}));
  if (a.numel() > 0) return form.grouped_weight_gradient(out, a, b, starts, into, scale);
  if (into == Into::kReplace) out.zero_();
}

void activate_experts(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts,
                      const ExpertGate& gate) {
  const ExpertForm& form = form_for("activate_experts", {&y, &x, &row_weights, &starts});
  check_gate(y, x, row_weights, starts);
  if (y.numel() > 0) form.activate_experts(y, x, row_weights, starts, gate);
}

void activate_experts_backward(const Tensor& x, const Tensor& d_y, const Tensor& d_row_weights,
                               const Tensor& row_weights, const Tensor& starts, const ExpertGate& gate) {
  const ExpertForm& form = form_for("activate_experts_backward", {&x, &d_y, &d_row_weights, &row_weights, &starts});
  check_gate(d_y, x, row_weights, starts);
  SHARDFIT_ASSERT(is_like(d_row_weights, row_weights));
  if (d_y.numel() > 0) form.activate_experts_backward(x, d_y, d_row_weights, row_weights, starts, gate);
}

}  // namespace shardfit::ops
