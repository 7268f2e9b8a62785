#include "model/key_value_cache.h"

#include <ATen/ops/bmm.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ops/form.h"

namespace shardfit {
namespace {

Tensor start_of(const Tensor& flat, at::IntArrayRef shape) {
  return flat.narrow(0, 0, c10::multiply_integers(shape)).view(shape);
}

// From the first to the last key that any of the queries sees.
Range seen_by(Range queries, int64_t window, const CachedRow& row) {
  const int64_t prefix = row.prefix;
  const int64_t first = window == 0 || prefix > 0 ? 0 : std::max<int64_t>(queries.begin - window + 1, 0);
  return {first, std::max(row.both_ways ? row.tokens.end : queries.end, prefix)};
}

// scores is [h, queries, keys].
void hide_unseen(const Tensor& scores, Range queries, Range keys, int64_t window, const CachedRow& row) {
  const int64_t prefix = row.prefix;
  if (queries.size() == 1 && (window == 0 || prefix == 0)) return;  // It sees all that seen_by() gave.
  const auto all = [&] { return scores.new_ones({queries.size(), keys.size()}, at::kBool); };
  const int64_t own_key = queries.begin - keys.begin;  // The diagonal on which each query meets itself.
  const Tensor hidden = all().triu_(row.both_ways ? keys.size() : own_key + 1);
  if (window > 0) hidden.logical_or_(all().tril_(own_key - window));
  hidden.narrow(1, 0, prefix).zero_();
  scores.masked_fill_(hidden, -HUGE_VAL);
}

}  // namespace

void attend_with_cache(const ModelContext& context, const Tensor& out, const Tensor& qkv, const Tensor& cache,
                       const CachedRow& row, const ops::AttentionShape& shape, const Tensor& sinks) {
  const Tensor query_room = context.memory.buffer("attention_queries", at::kFloat);
  const Tensor score_room = context.memory.buffer("attention_scores", at::kFloat);
  const int64_t h = shape.heads;
  const int64_t g = shape.kv_heads;
  const int64_t d = shape.head_dim;
  const Range tokens = row.tokens;
  SHARDFIT_ASSERT(qkv.size(0) == tokens.size() && row.prefix <= tokens.end);
  const auto by_head = [&](const Tensor& x) { return x.view({tokens.size(), -1, d}).transpose(0, 1); };  // [n,T,d]
  const Tensor heads = by_head(qkv);
  const Tensor cached = cache.view({2 * g, -1, d});  // The key heads, then the value heads.
  cached.narrow(1, tokens.begin, tokens.size()).copy_(heads.narrow(0, h, 2 * g));

  const Range all_seen = seen_by(tokens, shape.window, row);
  Tensor wide = cached.narrow(1, all_seen.begin, all_seen.size());
  if (wide.scalar_type() != at::kFloat) {
    wide = start_of(context.memory.buffer("attention_widened", at::kFloat), wide.sizes()).copy_(wide);
  }
  const double cap = shape.score_cap;
  for (const Range tile : chunks_of(tokens, score_room.numel() / (h * all_seen.size()))) {
    const Range seen = seen_by(tile, shape.window, row);
    const Tensor keys_and_values = wide.narrow(1, seen.begin - all_seen.begin, seen.size());
    const auto of_tile = [&](const Tensor& x) { return x.narrow(1, tile.begin - tokens.begin, tile.size()); };

    // The h/g heads that share a key head are stacked, so that one batched product serves them all.
    const Tensor queries = start_of(query_room, {h, tile.size(), d}).copy_(of_tile(heads.narrow(0, 0, h)));
    Tensor stacked = queries.mul_(ops::score_scale(shape) / (cap > 0 ? cap : 1)).view({g, -1, d});
    Tensor scores = start_of(score_room, {g, stacked.size(1), seen.size()});
    at::bmm_out(scores, stacked, keys_and_values.narrow(0, 0, g).mT());
    if (cap > 0) scores.tanh_().mul_(cap);
    hide_unseen(scores.view({h, tile.size(), -1}), tile, seen, shape.window, row);
    const Tensor largest = scores.amax(2, true);
    const Tensor sums = scores.sub_(largest).exp_().sum(2, true);
    if (sinks.defined()) sums.view({h, -1}).add_(sinks.unsqueeze(1).sub(largest.view({h, -1})).exp_());
    at::bmm_out(stacked, scores, keys_and_values.narrow(0, g, g)).div_(sums);  // The queries have served.
    of_tile(by_head(out)).copy_(queries);
  }
}

}  // namespace shardfit
