// The portable form of ops/experts.h.
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "device/tiered_array.h"
#include "ops/expert_forms.h"
#include "ops/portable.h"

namespace shardfit::ops {
namespace portable {
namespace {

// Runs of rows, short enough for the temporaries that base/scratch.h allows.
std::vector<Range> slices_of(Range rows, int64_t width) {
  return chunks_of(rows, std::max<int64_t>(1, kPortableSliceElements / width));
}

// A sort takes room for its int64 indices too.
std::vector<Range> slices_of(const Routing& routing) {
  return slices_of({0, routing.scores.size(0)}, 2 * routing.scores.size(1));
}

// The rows of each expert. On a GPU this waits for it.
std::vector<Range> rows_of_each(const Tensor& starts) {
  const Tensor on_host = starts.cpu();
  const auto* at = on_host.const_data_ptr<int32_t>();
  std::vector<Range> rows(starts.numel() - 1);
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = {at[i], at[i + 1]};
  return rows;
}

std::vector<Range> slices_of(const Tensor& x, const Tensor& starts) {
  const std::vector<Range> each = starts.defined() ? rows_of_each(starts) : std::vector<Range>{{0, x.size(0)}};
  return slices_of({each.front().begin, each.back().end}, x.size(1));
}

// The places of the `count` largest keys of each row. Unlike topk(), a stable sort settles ties.
Tensor best_of(const Tensor& keys, int64_t count) {
  return std::get<1>(keys.sort(/*stable=*/true, -1, /*descending=*/true)).narrow(-1, 0, count);
}

Tensor without_closed_clusters(const Tensor& keys, const RouterRule& rule) {
  if (rule.open_clusters == rule.clusters) return keys;
  const Tensor by_cluster = keys.view({keys.size(0), rule.clusters, -1});
  const Tensor sums = std::get<0>(by_cluster.topk(2)).sum(-1);
  const Tensor closed = sums.new_ones(sums.sizes(), at::kBool).scatter_(1, best_of(sums, rule.open_clusters), 0);
  return by_cluster.masked_fill(closed.unsqueeze(2), -INFINITY).view(keys.sizes());
}

Tensor sum_of_picked(const Tensor& picked) { return picked.sum(1, /*keepdim=*/true).add_(1e-20); }

void route(const Routing& routing, const Tensor& weights, const Tensor& preference, const RouterRule& rule) {
  for (const Range tokens : slices_of(routing)) {
    const Tensor scores = slice(routing.scores, tokens);
    if (rule.sigmoid) scores.sigmoid_();
    const Tensor picks =
        best_of(without_closed_clusters(preference.defined() ? scores.add(preference) : scores, rule), rule.picks);
    if (!rule.sigmoid) scores.copy_(scores.softmax(1));
    const Tensor picked = scores.gather(1, picks);
    if (rule.normalize) picked.div_(sum_of_picked(picked));
    slice(routing.picks, tokens).copy_(picks);
    slice(weights, tokens).copy_(picked.mul_(rule.scale));
  }
}

void sort_picks(const Routing& routing, const Tensor& row_weights, const Tensor& weights) {
  const auto [experts, order] = routing.picks.view(-1).sort(/*stable=*/true, 0, /*descending=*/false);
  routing.rows.view(-1).scatter_(0, order, count_up(0, order.numel(), order.device()));
  routing.tokens.copy_(order.div(weights.size(1), "floor"));
  routing.starts.copy_(at::searchsorted(experts, count_up(0, routing.starts.numel(), order.device())));
  row_weights.copy_(weights.view(-1).index_select(0, order));
}

void route_backward(const Tensor& d_logits, const Tensor& d_row_weights, const Tensor& d_scores, const Routing& routing,
                    const RouterRule& rule) {
  for (const Range tokens : slices_of(routing)) {
    const Tensor scores = slice(routing.scores, tokens);
    const Tensor picks = slice(routing.picks, tokens).to(at::kLong);
    const Tensor d_picked =
        d_row_weights.index_select(0, slice(routing.rows, tokens).view(-1)).view(picks.sizes()).mul_(rule.scale);
    if (rule.normalize) {
      const Tensor picked = scores.gather(1, picks);
      const Tensor sum = sum_of_picked(picked);
      d_picked.sub_(d_picked.mul(picked).sum(1, /*keepdim=*/true).div_(sum)).div_(sum);
    }
    const Tensor d_all = at::zeros_like(scores).scatter_(1, picks, d_picked);
    if (d_scores.defined()) d_all.add_(d_scores);
    d_all.mul_(scores);
    slice(d_logits, tokens).copy_(d_all.sub(scores.mul(rule.sigmoid ? d_all : d_all.sum(1, /*keepdim=*/true))));
  }
}

void combine_picks(const Tensor& y, const Tensor& sorted, const Routing& routing) {
  const int64_t picks = routing.rows.size(1);
  for (const Range tokens : slices_of({0, y.size(0)}, picks * y.size(1))) {
    const Tensor terms = sorted.index_select(0, slice(routing.rows, tokens).view(-1)).view({-1, picks, y.size(1)});
    slice(y, tokens).copy_(terms.sum(1, /*keepdim=*/false, at::kFloat).add_(slice(y, tokens)));
  }
}

void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                    double scale) {
  int64_t expert = 0;
  for (const Range rows : rows_of_each(starts)) {
    if (rows.size() > 0) portable::matmul(slice(out, rows), slice(a, rows), b[expert], into, scale);
    ++expert;
  }
}

void grouped_weight_gradient(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& starts, Into into,
                             double scale) {
  int64_t expert = 0;
  for (const Range rows : rows_of_each(starts)) {
    if (rows.size() > 0) portable::matmul(out[expert], slice(a, rows).t(), slice(b, rows), into, scale);
    if (rows.size() == 0 && into == Into::kReplace) out[expert].zero_();
    ++expert;
  }
}

// Views of some rows of x, and fp32 values from them.
struct Gates {
  Tensor gate;
  Tensor up;
  Tensor open;    // The sigmoid.
  Tensor swish;   // That, times the gate.
  Tensor factor;  // From up.

  Gates(const Tensor& x, const ExpertGate& rule) {
    const Tensor both = rule.interleaved ? x.view({x.size(0), -1, 2}).mT() : x.view({x.size(0), 2, -1});
    gate = both.select(1, 0);
    up = both.select(1, 1);
    swish = gate.to(at::kFloat).clamp_max(rule.limit);
    open = swish.mul(rule.sharpness).sigmoid_();
    swish.mul_(open);
    factor = up.to(at::kFloat).clamp(-rule.limit, rule.limit).add_(rule.up_offset);
  }
};

void activate_experts(const Tensor& y, const Tensor& x, const Tensor& row_weights, const Tensor& starts,
                      const ExpertGate& gate) {
  for (const Range rows : slices_of(x, starts)) {
    const Gates gates(slice(x, rows), gate);
    slice(y, rows).copy_(gates.swish.mul_(gates.factor).mul_(slice(row_weights, rows).unsqueeze(1)));
  }
}

void activate_experts_backward(const Tensor& x, const Tensor& d_y, const Tensor& d_row_weights,
                               const Tensor& row_weights, const Tensor& starts, const ExpertGate& gate) {
  for (const Range rows : slices_of(x, starts)) {
    const Gates gates(slice(x, rows), gate);
    const Tensor weights = slice(row_weights, rows).unsqueeze(1);
    const Tensor value = gates.swish.mul(gates.factor);
    slice(d_row_weights, rows).copy_(value.mul(slice(d_y, rows)).sum(1));
    const Tensor d_value = weights.mul(slice(d_y, rows));
    const Tensor slope = gates.open.neg().add_(1).mul_(gates.swish).mul_(gate.sharpness).add_(gates.open);
    gates.gate.copy_(slope.mul_(gates.factor).mul_(d_value).masked_fill_(gates.gate.to(at::kFloat).gt(gate.limit), 0));
    gates.up.copy_(d_value.mul_(gates.swish).masked_fill_(gates.up.to(at::kFloat).abs().gt(gate.limit), 0));
    slice(d_y, rows).copy_(value.mul_(weights));
  }
}

}  // namespace
}  // namespace portable

const ExpertForm kPortableExperts{portable::route,
                                  portable::sort_picks,
                                  portable::route_backward,
                                  portable::combine_picks,
                                  portable::grouped_matmul,
                                  portable::grouped_weight_gradient,
                                  portable::activate_experts,
                                  portable::activate_experts_backward};

}  // namespace shardfit::ops
