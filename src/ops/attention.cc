// Attention, in both forms: the views and copies around ATen's fused kernels, and a tiled composition for the rest.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/cpu.h"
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

std::vector<Span> spans_of(const PackedRows& rows) {
  std::vector<Span> spans;
  spans.reserve(rows.bounds.size());
  for (std::size_t i = 1; i < rows.bounds.size(); ++i) {
    spans.push_back({rows.bounds[i - 1], rows.bounds[i] - rows.bounds[i - 1]});
  }
  return spans;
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
  explicit TiledRow(const Heads& in)
      : in_(in), keys_(stack(in.k)), values_(stack(in.v)), scale_(1 / std::sqrt(static_cast<double>(in.q.size(2)))) {}

  void forward(const Attended& to) const {
    for (const Span tile : tiles()) {
      const Tensor scores = masked_scores(stack(tile(in_.q)), tile);
      const Tensor largest = scores.amax(2, true);
      const Tensor sums = scores.sub_(largest).exp_().sum(2, true);
      unstack(tile(to.out), scores.bmm(visible(values_, tile)).div_(sums));
      tile(to.log_sums, 1).copy_(sums.log_().add_(largest).view({-1, tile.count}));
    }
  }

  // Overwrites the inputs. A tile's queries are not needed after it; the keys and values are, until the end.
  void backward(const Attended& forward, const Tensor& d_out) const {
    const Tensor d_keys = keys_.new_zeros(keys_.sizes());
    const Tensor d_values = keys_.new_zeros(keys_.sizes());
    for (const Span tile : tiles()) {
      const Tensor queries = stack(tile(in_.q));
      const Tensor upstream = stack(tile(d_out));
      const Tensor log_sums = tile(forward.log_sums, 1).reshape({keys_.size(0), -1, 1});
      const Tensor mean_d_weight = upstream.mul(stack(tile(forward.out))).sum(2, true);
      const Tensor weights = masked_scores(queries, tile).sub_(log_sums).exp_();
      const Tensor d_scores = upstream.bmm(visible(values_, tile).mT()).sub_(mean_d_weight).mul_(weights);
      visible(d_values, tile).baddbmm_(weights.mT(), upstream);
      visible(d_keys, tile).baddbmm_(d_scores.mT(), queries, 1, scale_);
      unstack(tile(in_.q), d_scores.bmm(visible(keys_, tile)).mul_(scale_));
    }
    unstack(in_.k, d_keys);
    unstack(in_.v, d_values);
  }

 private:
  std::vector<Span> tiles() const {
    const int64_t tokens = in_.q.size(0);
    const int64_t per_query = in_.q.size(1) * std::max(tokens, in_.q.size(2));
    const int64_t step = std::max<int64_t>(1, kPortableSliceElements / per_query);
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

  // The keys or values that the tile's last query sees.
  static Tensor visible(const Tensor& x, Span tile) { return x.narrow(1, 0, tile.end()); }

  Tensor masked_scores(const Tensor& queries, Span tile) const {
    Tensor scores = queries.mul(scale_).bmm(visible(keys_, tile).mT());
    const Tensor future = scores.new_ones({tile.count, tile.count}, at::kBool).triu_(1);
    tile(scores.view({-1, tile.count, tile.end()}), 2).masked_fill_(future, -std::numeric_limits<float>::infinity());
    return scores;
  }

  Heads in_;
  Tensor keys_;
  Tensor values_;
  double scale_;
};

// ---- The CPU's fused kernel, which is slow in 16 bits

Tensor widened(const Tensor& matrix) {
  if (matrix.scalar_type() == at::kFloat) return matrix;
  Tensor wide = matrix.new_empty(matrix.sizes(), at::kFloat);
  cpu::convert_matrix(wide, matrix);
  return wide;
}

// Both are [T,n,d].
void narrow_into(const Tensor& to, const Tensor& from) { cpu::convert_matrix(to.flatten(1), from.flatten(1)); }

}  // namespace

void cpu::attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
                    const AttentionShape& shape) {
  for (const Span row : spans_of(rows)) {
    // ATen's kernel takes a query whose scores are all NaN for a masked one in short rows, and answers with zeros.
    if (!std::isfinite(sum_squares(row(qkv)))) {
      row(out).fill_(std::numeric_limits<float>::quiet_NaN());
      row(log_sums, 1).fill_(std::numeric_limits<float>::quiet_NaN());
      continue;
    }
    const Attended result = private_aten::cpu_attention(split(widened(row(qkv)), shape));
    narrow_into(by_head(row(out), shape), result.out);
    row(log_sums, 1).copy_(result.log_sums);
  }
}

void cpu::attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                             const PackedRows& rows, const AttentionShape& shape) {
  for (const Span row : spans_of(rows)) {
    const Heads gradient = private_aten::cpu_attention_backward(split(widened(row(qkv)), shape),
                                                                {by_head(widened(row(out)), shape), row(log_sums, 1)},
                                                                by_head(widened(row(d_out)), shape));
    const Heads to = split(row(qkv), shape);
    narrow_into(to.q, gradient.q);
    narrow_into(to.k, gradient.k);
    narrow_into(to.v, gradient.v);
  }
}

// Efficient attention goes row by row because its backward pads every row of a call to the longest.
void portable::attention_with(AttentionKernel kernel, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                              const PackedRows& rows, const AttentionShape& shape) {
  if (kernel == AttentionKernel::kFlash) {
    return assign({by_head(out, shape), log_sums}, private_aten::flash_attention(split(qkv, shape), rows));
  }
  for (const Span row : spans_of(rows)) {
    const Heads in = split(row(qkv), shape);
    const Attended to{by_head(row(out), shape), row(log_sums, 1)};
    if (kernel == AttentionKernel::kEfficient) {
      assign(to, private_aten::efficient_attention(with_repeated_keys(in)));
    } else {
      TiledRow(in).forward(to);
    }
  }
}

void portable::attention_backward_with(AttentionKernel kernel, const Tensor& qkv, const Tensor& d_out,
                                       const Tensor& out, const Tensor& log_sums, const PackedRows& rows,
                                       const AttentionShape& shape) {
  if (kernel == AttentionKernel::kFlash) {
    const Heads in = split(qkv, shape);
    return assign(
        in, private_aten::flash_attention_backward(in, {by_head(out, shape), log_sums}, by_head(d_out, shape), rows));
  }
  for (const Span row : spans_of(rows)) {
    const Heads in = split(row(qkv), shape);
    const Attended forward{by_head(row(out), shape), row(log_sums, 1)};
    const Tensor upstream = by_head(row(d_out), shape);
    if (kernel == AttentionKernel::kEfficient) {
      const Heads gradient = private_aten::efficient_attention_backward(with_repeated_keys(in), forward, upstream);
      assign(in, with_summed_keys(gradient, shape.kv_heads));
    } else {
      TiledRow(in).backward(forward, upstream);
    }
  }
}

}  // namespace shardfit::ops
