// The portable attention: the views and copies around ATen's CUDA kernels, and a tiled composition for the rest.
#include <algorithm>
#include <limits>

#include "ops/portable.h"
#include "ops/private_aten.h"

namespace shardfit::ops {
namespace {

using private_aten::Attended;
using private_aten::Heads;

// A range of tokens.
struct Span {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
  Tensor operator()(const Tensor& x, int64_t dim = 0) const { return x.narrow(dim, first, count); }
};

Span span_of(const PackedRows& rows, std::size_t row) {
  return {rows.bounds[row], rows.bounds[row + 1] - rows.bounds[row]};
}

// [T,nd] as [T,n,d]
Tensor by_head(const Tensor& x, const AttentionShape& shape) { return x.view({x.size(0), -1, shape.head_dim}); }

Heads split(const Tensor& qkv, const AttentionShape& shape) {
  const auto parts = by_head(qkv, shape).split_with_sizes({shape.heads, shape.kv_heads, shape.kv_heads}, 1);
  return {parts[0], parts[1], parts[2]};
}

void assign(const Attended& to, const Attended& from) {
  to.out.copy_(from.out);
  to.log_sums.copy_(from.log_sums);
}

void assign(const Heads& to, const Heads& from) {
  to.q.copy_(from.q);
  to.k.copy_(from.k);
  to.v.copy_(from.v);
}

// Some of the key heads, with the query heads that read them. A kernel's temporaries are then for these alone.
struct HeadGroup {
  Span queries;
  Span keys;

  Heads operator()(const Heads& all) const { return {queries(all.q, 1), keys(all.k, 1), keys(all.v, 1)}; }
  Attended operator()(const Attended& all) const { return {queries(all.out, 1), queries(all.log_sums)}; }
};

std::vector<HeadGroup> head_groups(const AttentionShape& shape) {
  const int64_t step = shape.kv_heads_at_once > 0 ? shape.kv_heads_at_once : shape.kv_heads;
  const int64_t ratio = shape.heads / shape.kv_heads;
  std::vector<HeadGroup> groups;
  for (int64_t first = 0; first < shape.kv_heads; first += step) {
    const int64_t count = std::min(step, shape.kv_heads - first);
    groups.push_back({{first * ratio, count * ratio}, {first, count}});
  }
  return groups;
}

// ---- Efficient attention, which has no grouped queries

Heads with_repeated_keys(const Heads& in) {
  const int64_t group = in.q.size(1) / in.k.size(1);
  if (group == 1) return in;
  const auto repeat = [&](const Tensor& x) {
    return x.unsqueeze(2).expand({-1, -1, group, -1}).contiguous().view(in.q.sizes());
  };
  return {in.q, repeat(in.k), repeat(in.v)};
}

Heads with_summed_keys(const Heads& gradient, int64_t kv_heads) {
  if (gradient.k.size(1) == kv_heads) return gradient;
  const auto sum = [&](const Tensor& x) { return x.unflatten(1, {kv_heads, -1}).sum(2); };
  return {gradient.q, sum(gradient.k), sum(gradient.v)};
}

// ---- The tiled composition

// One row's attention in fp32, a tile of t queries at a time. The h/g heads that share a key head are stacked, so that
// a tile is [g, h/g * t, ...] and one batched product serves them all.
class TiledRow {
 public:
  TiledRow(const Tensor& qkv, const PackedRows& rows, std::size_t row, const AttentionShape& shape)
      : shape_(shape),
        rows_(rows),
        row_(span_of(rows, row)),
        prefix_(prefix_of(rows, row, shape)),
        window_(shape.window > 0 ? std::min(shape.window, row_.count) : row_.count),
        scale_(score_scale(shape)),
        in_(split(row_(qkv), shape)),
        keys_(stack(in_.k)),
        values_(stack(in_.v)) {}

  void forward(const Attended& to) const {
    for (const Span tile : tiles()) {
      const Tensor scores = mask(capped_scores(stack(tile(in_.q)), tile), tile);
      const Tensor largest = scores.amax(2, true);
      const Tensor sums = scores.sub_(largest).exp_().sum(2, true);
      if (shape_.dropout.active()) scores.mul_(dropout_factors(tile));
      unstack(tile(to.out), scores.bmm(seen_by(tile)(values_, 1)).div_(sums));
      tile(to.log_sums, 1).copy_(sums.log_().add_(largest).view({-1, tile.count}));
    }
  }

  // Overwrites the inputs. A tile's queries are not needed after it; the keys and values are, until the end.
  void backward(const Attended& forward, const Tensor& d_out) const {
    const Tensor d_keys = keys_.new_zeros(keys_.sizes());
    const Tensor d_values = keys_.new_zeros(keys_.sizes());
    for (const Span tile : tiles()) {
      const Span seen = seen_by(tile);
      const Tensor kept = shape_.dropout.active() ? dropout_factors(tile) : Tensor();
      const Tensor queries = stack(tile(in_.q));
      const Tensor upstream = stack(tile(d_out));
      const Tensor log_sums = tile(forward.log_sums, 1).reshape({keys_.size(0), -1, 1});
      const Tensor mean_d_weight = upstream.mul(stack(tile(forward.out))).sum(2, true);
      const Tensor scores = capped_scores(queries, tile);
      const Tensor tanh_squared = shape_.score_cap > 0 ? scores.div(shape_.score_cap).square_() : Tensor();
      const Tensor weights = mask(scores, tile).sub_(log_sums).exp_();
      const Tensor d_scores = upstream.bmm(seen(values_, 1).mT());
      if (kept.defined()) d_scores.mul_(kept);
      d_scores.sub_(mean_d_weight).mul_(weights);
      if (kept.defined()) weights.mul_(kept);
      if (tanh_squared.defined()) d_scores.addcmul_(d_scores, tanh_squared, -1);
      seen(d_values, 1).baddbmm_(weights.mT(), upstream);
      seen(d_keys, 1).baddbmm_(d_scores.mT(), queries, 1, scale_);
      unstack(tile(in_.q), d_scores.bmm(seen(keys_, 1)).mul_(scale_));
    }
    unstack(in_.k, d_keys);
    unstack(in_.v, d_values);
  }

 private:
  std::vector<Span> tiles() const {
    const int64_t tokens = row_.count;
    const int64_t keys =
        prefix_ > 0 || !rows_.spans.empty() ? tokens : std::min(tokens, window_ + kPortableAttentionTile);
    const int64_t per_query = shape_.heads * std::max(keys, shape_.head_dim);
    const int64_t step = std::clamp<int64_t>(kPortableSliceElements / per_query, 1, kPortableAttentionTile);
    std::vector<Span> all;
    for (int64_t first = 0; first < tokens; first += step) all.push_back({first, std::min(step, tokens - first)});
    return all;
  }

  // A copy of x[t,n,d] as fp32 [g, n/g * t, d], and the way back.
  Tensor stack(const Tensor& x) const {
    const Tensor wide = x.new_empty({x.size(1), x.size(0), x.size(2)}, at::kFloat).copy_(x.transpose(0, 1));
    return wide.view({in_.k.size(1), -1, x.size(2)});
  }
  static void unstack(const Tensor& to, const Tensor& stacked) {
    to.copy_(stacked.view({to.size(1), to.size(0), to.size(2)}).transpose(0, 1));
  }

  // From the first to the last key that any of the tile's queries sees.
  Span seen_by(Span tile) const {
    const int64_t first = prefix_ > 0 ? 0 : std::max<int64_t>(tile.first - window_ + 1, 0);
    const int64_t end = last_key_of(rows_, row_.first + tile.end() - 1) + 1 - row_.first;
    return {first, std::max(end, prefix_) - first};
  }

  Tensor positions(Span span) const { return portable::count_up(span.first, span.count, keys_.device()); }

  Tensor capped_scores(const Tensor& queries, Span tile) const {
    const double cap = shape_.score_cap;
    Tensor scores = queries.mul(cap > 0 ? scale_ / cap : scale_).bmm(seen_by(tile)(keys_, 1).mT());
    if (cap > 0) scores.tanh_().mul_(cap);
    return scores;
  }

  // In place. It touches only the keys that some query of the tile does not see.
  Tensor mask(const Tensor& scores, Span tile) const {
    const Span seen = seen_by(tile);
    const bool slides = tile.end() - seen.first > window_;
    const int64_t first = std::max(prefix_, slides ? seen.first : tile.first);
    const Span doubtful{first - seen.first, seen.end() - first};
    if (doubtful.count == 0) return scores;
    const int64_t diagonal = tile.first - first;  // Where each query meets its own key.
    const Tensor hidden = scores.new_ones({tile.count, doubtful.count}, at::kBool);
    hidden.tril_(diagonal);
    for (const TokenSpan span : rows_.spans) {
      const int64_t begin = span.begin - row_.first, end = span.end - row_.first;
      if (end <= std::max(tile.first, first) || begin >= tile.end()) continue;
      hidden.slice(0, std::max<int64_t>(begin - tile.first, 0), end - tile.first)
          .slice(1, std::max<int64_t>(begin - first, 0), end - first)
          .fill_(true);
    }
    hidden.triu_(diagonal - window_ + 1).logical_not_();
    doubtful(scores.view({-1, tile.count, seen.count}), 2)
        .masked_fill_(hidden, -std::numeric_limits<float>::infinity());
    return scores;
  }

  // In the shape of the tile's scores.
  Tensor dropout_factors(Span tile) const {
    const Dropout& dropout = shape_.dropout;
    const Tensor seeds = portable::draw(portable::token_seeds(tile(row_(dropout.keys)), dropout.site),
                                        positions({0, shape_.heads}).unsqueeze(1));
    return portable::dropout_factors(seeds.view({shape_.kv_heads, -1, 1}), positions(seen_by(tile)),
                                     dropout.probability);
  }

  const AttentionShape& shape_;
  const PackedRows& rows_;
  Span row_;
  int64_t prefix_;
  int64_t window_;
  double scale_;
  Heads in_;
  Tensor keys_;
  Tensor values_;
};

}  // namespace

// Efficient attention goes row by row because its backward pads every row of a call to the longest.
void portable::attention_with(AttentionKernel kernel, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                              const PackedRows& rows, const AttentionShape& shape) {
  if (kernel == AttentionKernel::kFlash) {
    for (const HeadGroup& group : head_groups(shape)) {
      assign(group(Attended{by_head(out, shape), log_sums}),
             private_aten::flash_attention(group(split(qkv, shape)), rows, shape));
    }
    return;
  }
  for (std::size_t i = 0; i + 1 < rows.bounds.size(); ++i) {
    const Span row = span_of(rows, i);
    const Attended to{by_head(row(out), shape), row(log_sums, 1)};
    if (kernel == AttentionKernel::kEfficient) {
      for (const HeadGroup& group : head_groups(shape)) {
        assign(group(to), private_aten::efficient_attention(with_repeated_keys(group(split(row(qkv), shape))), shape));
      }
    } else {
      TiledRow(qkv, rows, i, shape).forward(to);
    }
  }
}

void portable::attention_backward_with(AttentionKernel kernel, const Tensor& qkv, const Tensor& d_out,
                                       const Tensor& out, const Tensor& log_sums, const PackedRows& rows,
                                       const AttentionShape& shape) {
  if (kernel == AttentionKernel::kFlash) {
    for (const HeadGroup& group : head_groups(shape)) {
      const Heads in = group(split(qkv, shape));
      assign(in, private_aten::flash_attention_backward(in, group(Attended{by_head(out, shape), log_sums}),
                                                        group.queries(by_head(d_out, shape), 1), rows, shape));
    }
    return;
  }
  for (std::size_t i = 0; i + 1 < rows.bounds.size(); ++i) {
    const Span row = span_of(rows, i);
    const Attended forward{by_head(row(out), shape), row(log_sums, 1)};
    const Tensor upstream = by_head(row(d_out), shape);
    if (kernel == AttentionKernel::kEfficient) {
      for (const HeadGroup& group : head_groups(shape)) {
        const Heads in = group(split(row(qkv), shape));
        const Heads gradient = private_aten::efficient_attention_backward(with_repeated_keys(in), group(forward),
                                                                          group.queries(upstream, 1), shape);
        assign(in, with_summed_keys(gradient, group.keys.count));
      }
    } else {
      TiledRow(qkv, rows, i, shape).backward(forward, upstream);
    }
  }
}

}  // namespace shardfit::ops
