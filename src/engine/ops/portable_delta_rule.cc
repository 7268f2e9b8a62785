// The portable delta rule: the formulas of ops/delta_rule.h in fp32, for one chunk of many heads at a time.
#include <ATen/ops/softplus.h>

#include "ops/delta_forms.h"
#include "ops/portable.h"

namespace shardfit::ops::portable {
namespace {

struct Run {
  int64_t first;
  int64_t count;
};

Tensor row_dots(const Tensor& a, const Tensor& b) { return a.mul(b).sum(2, true); }
Tensor sums_from_the_end(const Tensor& x) { return x.flip(1).cumsum(1).flip(1); }

// `lower` is 0 from the diagonal up. The inverted blocks on the diagonal double in size with each turn. ATen's solver
// would load another library on a GPU, whose memory no plan counts.
Tensor inverse_of_identity_plus(const Tensor& lower) {
  const Tensor indices = count_up(0, lower.size(1), lower.device());
  const Tensor apart = indices.bitwise_xor(indices.unsqueeze(1));
  Tensor inverse = apart.eq(0).to(at::kFloat).expand_as(lower);
  for (int64_t side = 1; side < lower.size(1); side *= 2) {
    const Tensor between_blocks = lower.mul(apart.ge(side).logical_and_(apart.lt(2 * side)));
    inverse = inverse.baddbmm(inverse.bmm(between_blocks), inverse, 1, -1);
  }
  return inverse;
}

// Every matrix is [value heads, tokens, ...].
class Chunk {
 public:
  Chunk(const DeltaOperands& x, Run key_heads, Run tokens)
      : x_(x),
        key_heads_(key_heads),
        heads_{key_heads.first * x.shape.sharers(), key_heads.count * x.shape.sharers()},
        tokens_(tokens),
        q_(shared(queries())),
        k_(shared(keys())),
        q_scale_(row_dots(q_, q_).add_(1e-6).mul_(x.shape.key_dim).rsqrt_()),
        k_scale_(row_dots(k_, k_).add_(1e-6).rsqrt_()),
        beta_(wide(gate(0)).sigmoid_()),
        rate_(of_heads(x.gates.log_rates).exp_()),
        shifted_(wide(gate(1)).add_(of_heads(x.gates.biases))),
        g_(at::softplus(shifted_).mul_(rate_).neg_()) {
    q_.mul_(q_scale_);
    k_.mul_(k_scale_);
    const Tensor sums =
        g_.cumsum(1, at::kDouble);  // A difference of fp32 sums would lose a weak decay after strong ones.
    decay_ = sums.sub(sums.mT()).clamp_max_(0).to(at::kFloat).exp_().tril_();
    e_ = sums.to(at::kFloat).exp_();
    f_ = decay_.select(1, -1).unsqueeze(2);
    overlaps_ = k_.bmm(k_.mT()).mul_(decay_).tril_(-1);
    inverse_ = inverse_of_identity_plus(overlaps_.mul(beta_.mT()));
    scores_ = q_.bmm(k_.mT()).mul_(decay_);
  }

  Tensor writes(const Tensor& state) const { return inverse_.bmm(wide(values()).sub_(k_.mul(e_).bmm(state))); }

  Tensor next_state(const Tensor& state, const Tensor& writes) const {
    return state.mul(whole_decay()).baddbmm_(k_.mul(f_).mT(), writes.mul(beta_));
  }

  void write_output(const Tensor& state, const Tensor& writes) const {
    out().copy_(q_.mul(e_).bmm(state).baddbmm_(scores_, writes.mul(beta_)));
  }

  // Overwrites the operands, adds to sums[2,hv], and returns the gradient of `state`.
  Tensor backward(const Tensor& state, const Tensor& d_next, const Tensor& sums) const {
    const Tensor w = writes(state);
    const Tensor u = w.mul(beta_);
    const Tensor d_out = wide(out());
    const Tensor d_u = k_.mul(f_).bmm(d_next).baddbmm_(scores_.mT(), d_out);
    const Tensor d_v = inverse_.mT().bmm(d_u.mul_(beta_));
    const Tensor d_scores = d_out.bmm(u.mT());
    const Tensor d_overlaps = d_v.bmm(u.mT()).neg_();
    const Tensor q_entering = d_out.bmm(state.mT()).mul_(e_);
    const Tensor k_entering = d_v.bmm(state.mT()).mul_(e_).neg_();
    const Tensor k_leaving = u.bmm(d_next.mT()).mul_(f_);

    const Tensor d_g = sums_from_the_end(d_scores.mul(scores_).addcmul_(d_overlaps, overlaps_)).tril_(-1).sum(2, true);
    d_g.add_(sums_from_the_end(row_dots(q_, q_entering).add_(row_dots(k_, k_entering))));
    d_g.slice(1, 1).add_(row_dots(k_, k_leaving).cumsum(1).slice(1, 0, -1));
    d_g.add_(row_dots(state, d_next).sum(1, true).mul_(whole_decay()));
    const Tensor d_a = shifted_.sigmoid().mul_(d_g).mul_(rate_).neg_();
    sums[0].narrow(0, heads_.first, heads_.count).add_(d_g.mul(g_).sum({1, 2}));
    sums[1].narrow(0, heads_.first, heads_.count).add_(d_a.sum({1, 2}));
    gate(0).copy_(row_dots(d_v, w).mul_(beta_.neg().add_(1)));
    gate(1).copy_(d_a);

    const Tensor& a = d_scores.mul_(decay_);
    const Tensor b = d_overlaps.mul_(decay_).tril_(-1);
    const Tensor d_q = q_entering.baddbmm_(a, k_);
    const Tensor d_k = k_entering.add_(k_leaving).baddbmm_(a.mT(), q_).baddbmm_(b.add(b.mT()), k_);
    queries().copy_(summed(d_q.addcmul_(q_, row_dots(q_, d_q), -x_.shape.key_dim).mul_(q_scale_)));
    keys().copy_(summed(d_k.addcmul_(k_, row_dots(k_, d_k), -1).mul_(k_scale_)));
    values().copy_(d_v);
    return d_next.mul(whole_decay()).baddbmm_(q_.mul(e_).mT(), d_out).baddbmm_(k_.mul(e_).mT(), d_v, 1, -1);
  }

 private:
  // Views of the operands.
  Tensor by_head(const Tensor& matrix, int64_t first_column, Run heads, int64_t width) const {
    const Tensor columns = matrix.narrow(1, first_column + heads.first * width, heads.count * width);
    return columns.narrow(0, tokens_.first, tokens_.count).unflatten(1, {heads.count, width}).transpose(0, 1);
  }
  Tensor queries() const { return by_head(x_.qkv, 0, key_heads_, x_.shape.key_dim); }
  Tensor keys() const { return by_head(x_.qkv, x_.shape.keys_width(), key_heads_, x_.shape.key_dim); }
  Tensor values() const { return by_head(x_.qkv, 2 * x_.shape.keys_width(), heads_, x_.shape.value_dim); }
  Tensor out() const { return by_head(x_.out, 0, heads_, x_.shape.value_dim); }
  Tensor gate(int64_t which) const { return by_head(x_.gates.inputs, which * x_.shape.value_heads, heads_, 1); }

  static Tensor wide(const Tensor& x) { return x.new_empty(x.sizes(), at::kFloat).copy_(x); }
  Tensor of_heads(const Tensor& x) const { return wide(x.narrow(0, heads_.first, heads_.count)).view({-1, 1, 1}); }

  // From key heads to the value heads that share them, and back.
  Tensor shared(const Tensor& x) const {
    return wide(x.unsqueeze(1).expand({-1, x_.shape.sharers(), -1, -1})).flatten(0, 1);
  }
  Tensor summed(const Tensor& x) const { return x.unflatten(0, {key_heads_.count, -1}).sum(1); }

  Tensor whole_decay() const { return e_.slice(1, -1); }

  const DeltaOperands& x_;
  Run key_heads_;
  Run heads_;
  Run tokens_;
  Tensor q_;
  Tensor k_;
  Tensor q_scale_;
  Tensor k_scale_;
  Tensor beta_;
  Tensor rate_;
  Tensor shifted_;  // a + bias
  Tensor g_;
  Tensor decay_;
  Tensor e_;
  Tensor f_;
  Tensor overlaps_;  // N
  Tensor inverse_;
  Tensor scores_;  // P
};

// Calls body(key heads, the chunks of one row, a state of zeros).
template <class Body>
void for_each_scan(const DeltaOperands& x, const Body& body) {
  const DeltaShape& shape = x.shape;
  const int64_t at_once = delta_key_heads_at_once(shape, x.qkv.size(0));
  for (std::size_t row = 0; row + 1 < x.rows.bounds.size(); ++row) {
    const int64_t end = x.rows.bounds[row + 1];
    std::vector<Run> chunks;
    for (int64_t first = x.rows.bounds[row]; first < end; first += kDeltaChunk) {
      chunks.push_back({first, std::min(kDeltaChunk, end - first)});
    }
    for (int64_t first = 0; first < shape.key_heads; first += at_once) {
      const Run heads{first, std::min(at_once, shape.key_heads - first)};
      body(heads, chunks, x.qkv.new_zeros({heads.count * shape.sharers(), shape.key_dim, shape.value_dim}, at::kFloat));
    }
  }
}

}  // namespace

void delta_rule(const DeltaOperands& x, const Tensor& state) {
  for_each_scan(x, [&](Run heads, const std::vector<Run>& chunks, const Tensor& zeros) {
    const Tensor carried = state.defined() ? state.narrow(0, heads.first * x.shape.sharers(), zeros.size(0)) : zeros;
    for (const Run tokens : chunks) {
      const Chunk chunk(x, heads, tokens);
      const Tensor writes = chunk.writes(carried);
      chunk.write_output(carried, writes);
      carried.copy_(chunk.next_state(carried, writes));
    }
  });
}

Tensor delta_rule_backward(const DeltaOperands& x) {
  Tensor sums = x.qkv.new_zeros({2, x.shape.value_heads}, at::kFloat);
  for_each_scan(x, [&](Run heads, const std::vector<Run>& chunks, const Tensor& zeros) {
    std::vector<Tensor> states(chunks.size(), zeros);
    for (std::size_t i = 0; i + 1 < chunks.size(); ++i) {
      const Chunk chunk(x, heads, chunks[i]);
      states[i + 1] = chunk.next_state(states[i], chunk.writes(states[i]));
    }
    Tensor d_state = zeros;
    for (std::size_t i = chunks.size(); i-- > 0;)
      d_state = Chunk(x, heads, chunks[i]).backward(states[i], d_state, sums);
  });
  return sums;
}

}  // namespace shardfit::ops::portable
