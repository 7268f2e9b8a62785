#include "ops/experts.h"

#include "device/tiered_array.h"
#include "ops/harness.h"
#include "ops/sinks.h"

namespace shardfit::ops::test {
namespace {

class Experts : public OpTest {
 protected:
  Tensor indices(at::IntArrayRef sizes) { return place(at::full(sizes, -1, at::kInt)); }

  Routing routing_for(const Tensor& logits, int64_t picks) {
    const int64_t tokens = logits.size(0);
    return {place(logits), indices({tokens, picks}), indices({tokens, picks}), indices({tokens * picks}),
            indices({logits.size(1) + 1})};
  }
};
INSTANTIATE_TEST_SUITE_P(, Experts, testing::ValuesIn(variants()), testing::PrintToStringParamName());

// As transformers' routers make it.
Tensor picks_by_topk(Tensor keys, const RouterRule& rule) {
  if (rule.clusters > 1) {
    const Tensor by_cluster = keys.view({keys.size(0), rule.clusters, -1});
    const Tensor sums = std::get<0>(by_cluster.topk(2)).sum(2);
    const Tensor least = std::get<0>(sums.topk(rule.open_clusters)).amin(1, true);
    keys = by_cluster.masked_fill(sums.lt(least).unsqueeze(2), -kInfinity).view(keys.sizes());
  }
  return std::get<1>(keys.topk(rule.picks));
}

TEST_P(Experts, EachRouterAndItsBackwardAgreeWithAutograd) {
  constexpr int64_t kTokens = 350, kCount = 12;  // The counting sort has from 3 to 17 runs.
  for (const RouterRule& rule :
       {RouterRule{.picks = 2}, RouterRule{.picks = 3, .normalize = false}, RouterRule{.picks = kCount},
        RouterRule{.picks = 2, .sigmoid = true, .normalize = false, .scale = 0.5},
        RouterRule{.picks = 4, .sigmoid = true, .scale = 2.5, .clusters = 4, .open_clusters = 2}}) {
    SCOPED_TRACE(testing::Message() << rule.picks << " picks, sigmoid " << rule.sigmoid);
    const Tensor logits = at::randn({kTokens, kCount}), preference = at::randn({kCount}) * 0.2;
    const Tensor d_weights = at::randn({kTokens, rule.picks}), d_scores = at::randn({kCount});
    const Tensor exact = leaf(logits);
    const Tensor scores = rule.sigmoid ? exact.sigmoid() : exact.softmax(1);
    const Tensor picks = picks_by_topk(rule.sigmoid ? scores + preference : scores, rule);
    const Tensor picked = scores.gather(1, picks);
    const Tensor weights = (rule.normalize ? picked / picked.sum(1, true) : picked) * rule.scale;
    ((weights * d_weights).sum() + (scores * d_scores).sum()).backward();
    const Tensor order = picks.view(-1).argsort(/*stable=*/true, 0, /*descending=*/false);

    const auto run = [&] {
      const Routing routing = routing_for(logits, rule.picks);
      const Tensor unsorted = garbage(picks.sizes(), at::kFloat), sorted = garbage({picks.numel()}, at::kFloat);
      const Tensor d_logits = garbage(logits.sizes());
      route(routing, unsorted, rule.sigmoid ? place(preference) : Tensor(), rule);
      sort_picks(routing, sorted, unsorted);
      EXPECT_TRUE(routing.picks.cpu().to(at::kLong).equal(picks));
      EXPECT_TRUE(routing.rows.cpu().view(-1).to(at::kLong).equal(order.argsort()));
      EXPECT_TRUE(routing.tokens.cpu().to(at::kLong).equal(order.div(rule.picks, "floor")));
      EXPECT_TRUE(routing.starts.cpu().diff().to(at::kLong).equal(picks.view(-1).bincount({}, kCount)));
      route_backward(d_logits, place(d_weights.view(-1).index_select(0, order)), place(d_scores), routing, rule);
      return Tensors{routing.scores, sorted, d_logits};
    };
    expect_results(run, {scores, weights.view(-1).index_select(0, order), exact.grad()});
  }
}

TEST_P(Experts, OfEqualCandidatesTheFirstArePickedAndANaNShowsInTheWeights) {
  const Tensor logits = at::zeros({3, 6});
  logits[1][4].fill_(1);
  logits[2][5].fill_(kNaN);
  const Routing routing = routing_for(logits, 2);
  const Tensor weights = garbage({3, 2}, at::kFloat);
  route(routing, weights, {}, {.picks = 2});
  EXPECT_TRUE(routing.picks.cpu().view(-1).equal(at::tensor({0, 1, 4, 0, 5, 0}, at::kInt)));
  EXPECT_TRUE(all_finite(weights.narrow(0, 0, 2)));
  EXPECT_FALSE(all_finite(weights[2]));
}

TEST_P(Experts, EachTokenGetsTheSumOfItsRows) {
  for (const int64_t width : {1, 19, 264}) {
    const Tensor y = random({7, width}), sorted = random({21, width});
    const Tensor rows = at::randn({21}).argsort();
    const auto run = [&] {
      Tensors results{place(y)};
      combine_picks(results[0], place(sorted), {.rows = place(rows.to(at::kInt).view({7, 3}))});
      return results;
    };
    expect_results(run, {sorted.to(at::kDouble).index_select(0, rows).view({7, 3, width}).sum(1) + y});
  }
}

// The sizes are those of a bias, of an adapter, ragged, and beyond a tile. The rows outside `starts` must stay.
TEST_P(Experts, GroupedProductsAgreeWithOneProductForEachExpertHoweverTheRowsFall) {
  struct Case {
    std::vector<int32_t> starts;
    int64_t inputs;
    int64_t outputs;
  };
  for (const Case& each : {Case{{2, 3, 3, 20, 23}, 1, 40}, Case{{0, 9, 30}, 40, 1}, Case{{4, 4, 4}, 8, 8},
                           Case{{0, 0, 37, 37}, 35, 21}, Case{{1, 140, 141}, 72, 8}, Case{{0, 5, 12}, 136, 144}}) {
    SCOPED_TRACE(testing::Message() << each.inputs << " to " << each.outputs);
    const int64_t count = std::ssize(each.starts) - 1, rows = each.starts.back() + 2;
    const Tensor x = random({rows, each.inputs}), d_y = random({rows, each.outputs});
    const Tensor weights = random({count, each.outputs, each.inputs}), before = at::randn(weights.sizes());
    const Tensor y = d_y.to(at::kDouble), d_x = x.to(at::kDouble), d_weights = at::zeros(weights.sizes(), at::kDouble);
    for (int64_t e = 0; e < count; ++e) {
      const Range own{each.starts[e], each.starts[e + 1]};
      const Tensor input = slice(x, own).to(at::kDouble), upstream = slice(d_y, own).to(at::kDouble);
      slice(y, own).copy_(input.mm(weights[e].to(at::kDouble).t()));
      slice(d_x, own).add_(upstream.mm(weights[e].to(at::kDouble)), 0.5);
      d_weights[e].copy_(upstream.t().mm(input));
    }
    const auto run = [&] {
      const Tensor starts = place(at::tensor(each.starts, at::kInt));
      Tensors results{place(d_y), place(x), place(x.to(at::kFloat)), garbage(weights.sizes(), at::kFloat),
                      place(before)};
      grouped_matmul(results[0], place(x), place(weights).mT(), starts, Into::kReplace);
      for (const int i : {1, 2}) grouped_matmul(results[i], place(d_y), place(weights), starts, Into::kAdd, 0.5);
      grouped_weight_gradient(results[3], place(d_y), place(x), starts, Into::kReplace);
      grouped_weight_gradient(results[4], place(d_y), place(x), starts, Into::kAdd, 2);
      return results;
    };
    expect_results(run, {y, d_x, d_x, d_weights, d_weights * 2 + before});
  }
}

TEST_P(Experts, BothActivationsAndTheirBackwardsAgreeWithAutograd) {
  // No 16-bit value meets this limit exactly, where releases of torch differ on the slope.
  for (const ExpertGate& rule : {ExpertGate{}, ExpertGate{1.702, 2.001, 1, true}}) {
    for (const int64_t width : {1, 13, 64, 300}) {
      const Tensor x = random({6, 2 * width}, 2), d_y = random({6, width}), weights = at::randn({6});
      const Tensor exact_x = leaf(x), exact_weights = leaf(weights);
      const Tensors parts = rule.interleaved ? exact_x.view({6, width, 2}).unbind(2) : exact_x.split(width, 1);
      const Tensor gate = parts[0].clamp_max(rule.limit), up = parts[1].clamp(-rule.limit, rule.limit);
      const Tensor y = (up + rule.up_offset) * gate * (gate * rule.sharpness).sigmoid() * exact_weights.unsqueeze(1);
      y.backward(d_y.to(at::kDouble));
      const auto own = [](const Tensor& all) { return all.narrow(0, 1, 4); };
      const auto run = [&] {
        const Tensor starts = place(at::tensor({1, 3, 5}, at::kInt));
        const Tensor out = place(d_y), d_x = place(x), again = place(d_y), d_weights = garbage({6}, at::kFloat);
        activate_experts(out, place(x), place(weights), starts, rule);
        activate_experts_backward(d_x, again, d_weights, place(weights), starts, rule);
        for (const int row : {0, 5}) EXPECT_TRUE(out[row].cpu().equal(d_y[row]) && d_x[row].cpu().equal(x[row]));
        return Tensors{own(out), own(again), own(d_x), own(d_weights)};
      };
      expect_results(run, {own(y), own(y), own(exact_x.grad()), own(exact_weights.grad())});
    }
  }
}

TEST_P(Experts, AttentionWithSinksAgreesWithASoftmaxOverOneMoreLogit) {
  constexpr int64_t kTokens = 9, kHeads = 3, kWidth = 20;
  const Tensor qkv = random({kTokens, 3 * kHeads * kWidth}), d_out = random({kTokens, kHeads * kWidth});
  const Tensor sinks = random({kHeads}, 2), exact_qkv = leaf(qkv), exact_sinks = leaf(sinks);
  const Tensors parts = exact_qkv.view({kTokens, 3 * kHeads, kWidth}).transpose(0, 1).split(kHeads);
  const Tensor later = at::full({kTokens, kTokens}, true, at::kBool).triu(1);
  const Tensor scores = (parts[0].bmm(parts[1].mT()) / std::sqrt(kWidth)).masked_fill(later, -kInfinity);
  const Tensor all = at::cat({scores, exact_sinks.view({-1, 1, 1}).expand({-1, kTokens, 1})}, 2).softmax(2);
  const Tensor out = all.narrow(2, 0, kTokens).bmm(parts[2]).transpose(0, 1).reshape(d_out.sizes());
  out.backward(d_out.to(at::kDouble));

  const auto run = [&] {
    const AttentionShape shape{.heads = kHeads, .kv_heads = kHeads, .head_dim = kWidth};
    const PackedRows rows{{0, kTokens}, place(at::tensor({0, static_cast<int>(kTokens)}, at::kInt))};
    const Tensor log_sums = garbage({kHeads, kTokens}, at::kFloat), d_sinks = place(at::full({kHeads}, 1.0));
    Tensors results{garbage(d_out.sizes()), place(qkv)};
    attention(results[0], log_sums, results[1], rows, shape);
    add_sinks(results[0], log_sums, place(sinks));
    sinks_backward(d_sinks, place(d_out), results[0], log_sums, place(sinks));
    attention_backward(results[1], place(d_out), results[0], log_sums, rows, shape);
    results.push_back(d_sinks.to(type()));
    return results;
  };
  expect_results(run, {out, exact_qkv.grad(), exact_sinks.grad() + 1}, {.of_each = 2, .of_largest = 2});
}

}  // namespace
}  // namespace shardfit::ops::test
