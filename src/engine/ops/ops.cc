#include "ops/ops.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "ops/cpu.h"
#include "ops/dispatch.h"
#include "ops/forked_attention.h"
#include "ops/fused.h"
#include "ops/portable.h"

namespace shardfit::ops {
namespace {

const Form& form_for(const char* op, Operands operands) {
  const FormKind kind = form_kind(op, operands);
  if (kind == FormKind::kFused) return *fused::form_on((*operands.begin())->device());
  return kind == FormKind::kCpu ? cpu::kForm : portable::kForm;
}

bool is_gradient(const Tensor& x) { return has_type(x, {at::kFloat, at::kBFloat16}) && x.is_contiguous(); }
bool is_total(const Tensor& x) { return has_type(x, {at::kDouble}) && x.numel() == 1; }

// What BLAS takes without a copy.
bool is_blas_matrix(const Tensor& x) {
  return is_real(x) && x.dim() == 2 && (x.numel() <= 1 || x.stride(0) == 1 || x.stride(1) == 1);
}

void check_norm(const Tensor& x, const Norm& norm) {
  SHARDFIT_ASSERT(is_matrix(x) && is(norm.weight, x.scalar_type(), {x.size(1)}));
  SHARDFIT_ASSERT(norm.kind == NormKind::kLayer ? is_like(norm.bias, norm.weight) : !norm.bias.defined());
}

void check_head_norms(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                      const Tensor& positions) {
  SHARDFIT_ASSERT(is_matrix(qkv) && is(positions, at::kInt, {qkv.size(0)}));
  SHARDFIT_ASSERT(is_matrix(table) && has_type(table, {at::kFloat}) && table.size(1) % 2 == 0);
  const int64_t head_dim = norms.query.weight.numel();
  SHARDFIT_ASSERT(is(norms.query.weight, qkv.scalar_type(), {head_dim}) && head_dim % 2 == 0);
  SHARDFIT_ASSERT(table.size(1) > 0 && table.size(1) <= head_dim);
  SHARDFIT_ASSERT(is_like(norms.key.weight, norms.query.weight) && norms.query.kind != NormKind::kLayer);
  SHARDFIT_ASSERT(norms.key.kind == norms.query.kind && norms.key.epsilon == norms.query.epsilon);
  SHARDFIT_ASSERT(norms.query_heads > 0 && norms.key_heads > 0);
  SHARDFIT_ASSERT(is(raw, qkv.scalar_type(), {qkv.size(0), (norms.query_heads + norms.key_heads) * head_dim}));
  SHARDFIT_ASSERT(raw.size(1) <= qkv.size(1));
}

void check_activation(const Tensor& y, const Tensor& x) {
  SHARDFIT_ASSERT(is_matrix(y) && (is_like(x, y) || is(x, y.scalar_type(), {y.size(0), 2 * y.size(1)})));
}

void check_dropout(const Dropout& mask, int64_t tokens) {
  SHARDFIT_ASSERT(mask.probability >= 0 && mask.probability < 1);
  SHARDFIT_ASSERT(!mask.active() || is(mask.keys, at::kInt, {tokens}));
}

void check_attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
                     const AttentionShape& shape) {
  SHARDFIT_ASSERT(shape.heads > 0 && shape.kv_heads > 0 && shape.head_dim > 0 && shape.heads % shape.kv_heads == 0);
  SHARDFIT_ASSERT(is_matrix(qkv) && qkv.size(1) == (shape.heads + 2 * shape.kv_heads) * shape.head_dim);
  const int64_t tokens = qkv.size(0);
  SHARDFIT_ASSERT(is(out, qkv.scalar_type(), {tokens, shape.heads * shape.head_dim}));
  SHARDFIT_ASSERT(is(log_sums, at::kFloat, {shape.heads, tokens}));
  if (tokens == 0) return;
  SHARDFIT_ASSERT(!rows.bounds.empty() && rows.bounds.front() == 0 && rows.bounds.back() == tokens);
  SHARDFIT_ASSERT(std::ranges::adjacent_find(rows.bounds, std::greater_equal()) == rows.bounds.end());
  SHARDFIT_ASSERT(is(rows.device_bounds, at::kInt, {std::ssize(rows.bounds)}));
  SHARDFIT_ASSERT(rows.prefixes.empty() || rows.prefixes.size() + 1 == rows.bounds.size());
  SHARDFIT_ASSERT(shape.window >= 0 && shape.score_cap >= 0 && (!shape.both_ways || shape.window == 0));
  check_dropout(shape.dropout, tokens);
}

// Returns whether there is anything to move.
bool check_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  SHARDFIT_ASSERT(is_matrix(to) && is_matrix(from) && to.size(1) == from.size(1));
  const int64_t count = moved_rows(to_rows, from, from_rows);
  SHARDFIT_ASSERT(to_rows.defined() ? is(to_rows, at::kInt, {count}) : count <= to.size(0));
  SHARDFIT_ASSERT(from_rows.defined() ? is(from_rows, at::kInt, {count}) : count <= from.size(0));
  return count > 0 && to.size(1) > 0;
}

void check_adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
                 const AdamStep& step) {
  SHARDFIT_ASSERT(is_gradient(gradient) && is(weights, at::kFloat, gradient.sizes()) && step.step >= 1);
  SHARDFIT_ASSERT(is_like(first_moment, weights) && is_like(second_moment, weights));
}

}  // namespace

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale) {
  const Form& form = form_for("matmul", {&out, &a, &b});
  SHARDFIT_ASSERT(is_blas_matrix(out) && is_blas_matrix(a) && is_blas_matrix(b));
  SHARDFIT_ASSERT(a.size(1) == b.size(0) && out.size(0) == a.size(0) && out.size(1) == b.size(1));
  SHARDFIT_ASSERT(has_type(b, {a.scalar_type()}) && has_type(out, {a.scalar_type(), at::kFloat}));
  if (out.numel() == 0) return;
  if (a.size(1) == 0) {
    if (into == Into::kReplace) out.zero_();
    return;
  }
  form.matmul(out, a, b, into, scale);
}

void add_bias(const Tensor& x, const Tensor& bias) {
  const Form& form = form_for("add_bias", {&x, &bias});
  SHARDFIT_ASSERT(is_matrix(x) && is(bias, x.scalar_type(), {x.size(1)}));
  if (x.numel() > 0) form.add_bias(x, bias);
}

void bias_backward(const Tensor& d_bias, const Tensor& d_y) {
  const Form& form = form_for("bias_backward", {&d_bias, &d_y});
  SHARDFIT_ASSERT(is_matrix(d_y) && is(d_bias, at::kFloat, {d_y.size(1)}));
  if (d_y.numel() > 0) form.bias_backward(d_bias, d_y);
}

void norm(const Tensor& y, const Tensor& x, const Norm& norm) {
  const Form& form = form_for("norm", {&y, &x, &norm.weight, &norm.bias});
  check_norm(x, norm);
  SHARDFIT_ASSERT(is_like(y, x));
  if (x.numel() > 0) form.norm(y, x, norm);
}

void norm_and_copy(const Tensor& y, const Tensor& copy, const Tensor& x, const Norm& norm) {
  const Form& form = form_for("norm_and_copy", {&y, &copy, &x, &norm.weight, &norm.bias});
  check_norm(x, norm);
  SHARDFIT_ASSERT(is_like(y, x) && is_like(copy, x));
  if (x.numel() == 0) return;
  if (form.norm_and_copy != nullptr) return form.norm_and_copy(y, copy, x, norm);
  form.convert(copy, x);
  form.norm(y, x, norm);
}

void norm_backward(const Tensor& d_x, const Tensor& d_weight, const Tensor& d_bias, const Tensor& d_y, const Tensor& x,
                   const Norm& norm) {
  const Form& form = form_for("norm_backward", {&d_x, &d_weight, &d_bias, &d_y, &x, &norm.weight, &norm.bias});
  check_norm(x, norm);
  SHARDFIT_ASSERT(is_like(d_x, x) && is_like(d_y, x));
  SHARDFIT_ASSERT(!d_weight.defined() || is(d_weight, at::kFloat, {x.size(1)}));
  SHARDFIT_ASSERT(!d_bias.defined() || (norm.bias.defined() && is(d_bias, at::kFloat, {x.size(1)})));
  if (x.numel() == 0) return;
  SHARDFIT_ASSERT(d_x.const_data_ptr() != d_y.const_data_ptr() && d_x.const_data_ptr() != x.const_data_ptr());
  form.norm_backward(d_x, d_weight, d_bias, d_y, x, norm);
}

void rotary(const Tensor& qkv, const RotaryShape& shape, const Tensor& table, const Tensor& positions, bool inverse) {
  const Form& form = form_for("rotary", {&qkv, &table, &positions});
  SHARDFIT_ASSERT(is_matrix(qkv) && is(positions, at::kInt, {qkv.size(0)}));
  SHARDFIT_ASSERT(is_matrix(table) && has_type(table, {at::kFloat}) && table.size(1) % 2 == 0);
  SHARDFIT_ASSERT(shape.heads >= 0 && shape.heads * shape.head_dim <= qkv.size(1));
  SHARDFIT_ASSERT(shape.first >= 0 && shape.first + table.size(1) <= shape.head_dim);
  if (qkv.size(0) * shape.heads * table.size(1) > 0) form.rotary(qkv, shape, table, positions, inverse);
}

void norm_and_rotate(const Tensor& qkv, const Tensor& raw, const HeadNorms& norms, const Tensor& table,
                     const Tensor& positions) {
  const Form& form =
      form_for("norm_and_rotate", {&qkv, &raw, &norms.query.weight, &norms.key.weight, &table, &positions});
  check_head_norms(qkv, raw, norms, table, positions);
  if (raw.numel() > 0) form.norm_and_rotate(qkv, raw, norms, table, positions);
}

void norm_and_rotate_backward(const Tensor& d_qkv, const Tensor& d_query_weight, const Tensor& d_key_weight,
                              const Tensor& raw, const HeadNorms& norms, const Tensor& table, const Tensor& positions) {
  const Form& form = form_for("norm_and_rotate_backward", {&d_qkv, &d_query_weight, &d_key_weight, &raw,
                                                           &norms.query.weight, &norms.key.weight, &table, &positions});
  check_head_norms(d_qkv, raw, norms, table, positions);
  for (const Tensor* d_weight : {&d_query_weight, &d_key_weight}) {
    SHARDFIT_ASSERT(!d_weight->defined() || is(*d_weight, at::kFloat, norms.query.weight.sizes()));
  }
  if (raw.numel() > 0) form.norm_and_rotate_backward(d_qkv, d_query_weight, d_key_weight, raw, norms, table, positions);
}

void activate(const Tensor& y, const Tensor& x, Activation f) {
  const Form& form = form_for("activate", {&y, &x});
  check_activation(y, x);
  if (y.numel() > 0) form.activate(y, x, f);
}

void activate_backward(const Tensor& x, const Tensor& d_y, Activation f) {
  const Form& form = form_for("activate_backward", {&x, &d_y});
  check_activation(d_y, x);
  if (d_y.numel() > 0) form.activate_backward(x, d_y, f);
}

void dropout(const Tensor& to, const Tensor& from, const Dropout& mask, Into into) {
  const Form& form = form_for("dropout", {&to, &from, &mask.keys});
  SHARDFIT_ASSERT(is_matrix(from) && is_like(to, from));
  check_dropout(mask, from.size(0));
  if (to.numel() > 0) form.dropout(to, from, mask, into);
}

void attention(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const PackedRows& rows,
               const AttentionShape& shape) {
  const Form& form = form_for("attention", {&out, &log_sums, &qkv, &rows.device_bounds, &shape.dropout.keys});
  if (!rows.shared.empty()) return forked_attention(form, out, log_sums, qkv, rows, shape);
  check_attention(out, log_sums, qkv, rows, shape);
  if (qkv.numel() > 0) form.attention(out, log_sums, qkv, rows, shape);
}

void attention_backward(const Tensor& qkv, const Tensor& d_out, const Tensor& out, const Tensor& log_sums,
                        const PackedRows& rows, const AttentionShape& shape) {
  const Form& form =
      form_for("attention_backward", {&qkv, &d_out, &out, &log_sums, &rows.device_bounds, &shape.dropout.keys});
  if (!rows.shared.empty()) return forked_attention_backward(form, qkv, d_out, out, log_sums, rows, shape);
  check_attention(out, log_sums, qkv, rows, shape);
  SHARDFIT_ASSERT(is_like(d_out, out));
  if (qkv.numel() > 0) form.attention_backward(qkv, d_out, out, log_sums, rows, shape);
}

void copy_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  const Form& form = form_for("copy_rows", {&to, &to_rows, &from, &from_rows});
  if (check_rows(to, to_rows, from, from_rows)) form.copy_rows(to, to_rows, from, from_rows);
}

void add_rows(const Tensor& to, const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  const Form& form = form_for("add_rows", {&to, &to_rows, &from, &from_rows});
  SHARDFIT_ASSERT(has_type(to, {at::kFloat}));
  if (check_rows(to, to_rows, from, from_rows)) form.add_rows(to, to_rows, from, from_rows);
}

void cross_entropy_tile(const Tensor& log_sums, const Tensor& picked, const Tensor& logits, const Tensor& labels,
                        int64_t first_id, const Tensor& rivals, const Tensor& totals) {
  const Form& form = form_for("cross_entropy_tile", {&log_sums, &picked, &logits, &labels, &rivals, &totals});
  SHARDFIT_ASSERT(is_matrix(logits) && is(labels, at::kInt, {logits.size(0)}));
  SHARDFIT_ASSERT(is(log_sums, at::kFloat, {logits.size(0)}) && is_like(picked, log_sums));
  SHARDFIT_ASSERT(rivals.defined() ? is_like(rivals, log_sums) && is_like(totals, log_sums) : !totals.defined());
  if (logits.numel() > 0) form.cross_entropy_tile(log_sums, picked, logits, labels, first_id, rivals, totals);
}

void cross_entropy_backward(const Tensor& logits, const Tensor& log_sums, const Tensor& labels, int64_t first_id,
                            double scale, double cap, const Tensor& weights) {
  const Form& form = form_for("cross_entropy_backward", {&logits, &log_sums, &labels, &weights});
  SHARDFIT_ASSERT(is_matrix(logits) && is(labels, at::kInt, {logits.size(0)}));
  SHARDFIT_ASSERT(is(log_sums, at::kFloat, {logits.size(0)}) && cap >= 0);
  SHARDFIT_ASSERT(!weights.defined() || is_like(weights, log_sums));
  if (logits.numel() > 0) form.cross_entropy_backward(logits, log_sums, labels, first_id, scale, cap, weights);
}

void soft_cap(const Tensor& x, double cap) {
  const Form& form = form_for("soft_cap", {&x});
  SHARDFIT_ASSERT(is_real(x) && x.is_contiguous() && cap > 0);
  if (x.numel() > 0) form.soft_cap(x, cap);
}

void convert(const Tensor& to, const Tensor& from) {
  const Form& form = form_for("convert", {&to, &from});
  SHARDFIT_ASSERT(is_real(to) && is_real(from) && to.sizes() == from.sizes());
  SHARDFIT_ASSERT(to.is_contiguous() && from.is_contiguous());
  if (to.numel() > 0) form.convert(to, from);
}

void accumulate(const Tensor& to, const Tensor& from, std::uint64_t seed, int64_t first_index) {
  const Form& form = form_for("accumulate", {&to, &from});
  SHARDFIT_ASSERT(is_gradient(to) && is(from, at::kFloat, to.sizes()) && first_index >= 0);
  if (to.numel() > 0) form.accumulate(to, from, seed, first_index);
}

void add_squares(const Tensor& total, const Tensor& x) {
  const Form& form = form_for("add_squares", {&total, &x});
  SHARDFIT_ASSERT(is_total(total) && is_gradient(x));
  if (x.numel() > 0) form.add_squares(total, x);
}

void adamw(const Tensor& weights, const Tensor& first_moment, const Tensor& second_moment, const Tensor& gradient,
           const AdamStep& step) {
  const Form& form = form_for("adamw", {&weights, &first_moment, &second_moment, &gradient});
  check_adamw(weights, first_moment, second_moment, gradient, step);
  if (weights.numel() > 0) form.adamw(weights, first_moment, second_moment, gradient, step);
}

void adamw_and_cast(const Tensor& rounded, const Tensor& weights, const Tensor& first_moment,
                    const Tensor& second_moment, const Tensor& gradient, const AdamStep& step) {
  const Form& form = form_for("adamw_and_cast", {&rounded, &weights, &first_moment, &second_moment, &gradient});
  check_adamw(weights, first_moment, second_moment, gradient, step);
  SHARDFIT_ASSERT(is(rounded, at::kBFloat16, weights.sizes()) || is(rounded, at::kHalf, weights.sizes()));
  if (weights.numel() == 0) return;
  if (form.adamw_and_cast != nullptr) {
    return form.adamw_and_cast(rounded, weights, first_moment, second_moment, gradient, step);
  }
  form.adamw(weights, first_moment, second_moment, gradient, step);
  form.convert(rounded, weights);
}

}  // namespace shardfit::ops
