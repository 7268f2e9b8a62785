// One implementation of all the ops. ops.cc checks the operands, returns early if they are empty, and picks a form.
// Each member does what ops/ops.h says of the function of its name.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/fused_arguments.h"
#include "ops/ops.h"

namespace shardfit::ops {

struct Form {
  decltype(&ops::matmul) matmul;
  decltype(&ops::add_bias) add_bias;
  decltype(&ops::bias_backward) bias_backward;
  decltype(&ops::norm) norm;
  decltype(&ops::norm_backward) norm_backward;
  decltype(&ops::rotary) rotary;
  decltype(&ops::norm_and_rotate) norm_and_rotate;
  decltype(&ops::norm_and_rotate_backward) norm_and_rotate_backward;
  decltype(&ops::activate) activate;
  decltype(&ops::activate_backward) activate_backward;
  decltype(&ops::dropout) dropout;
  decltype(&ops::attention) attention;
  decltype(&ops::attention_backward) attention_backward;
  decltype(&ops::copy_rows) copy_rows;
  decltype(&ops::add_rows) add_rows;
  decltype(&ops::cross_entropy_tile) cross_entropy_tile;
  decltype(&ops::cross_entropy_backward) cross_entropy_backward;
  decltype(&ops::soft_cap) soft_cap;
  decltype(&ops::convert) convert;
  decltype(&ops::accumulate) accumulate;
  decltype(&ops::add_squares) add_squares;
  decltype(&ops::adamw) adamw;

  // Null in a form that has nothing better than the two ops in turn.
  decltype(&ops::norm_and_copy) norm_and_copy = nullptr;
  decltype(&ops::adamw_and_cast) adamw_and_cast = nullptr;
};

// Whether CPU tensors take the portable form. It starts as true if SHARDFIT_PORTABLE_OPS=1. For tests.
void use_portable_form_on_cpu(bool portable);

inline DType dtype_of(const Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  return type == at::kFloat ? DType::kFloat32 : type == at::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

inline double score_scale(const AttentionShape& shape) {
  return shape.scale != 0 ? shape.scale : 1 / std::sqrt(static_cast<double>(shape.head_dim));
}

// How many of a row's leading keys all its queries see.
inline int32_t prefix_of(const PackedRows& rows, std::size_t row, const AttentionShape& shape) {
  const int32_t tokens = rows.bounds[row + 1] - rows.bounds[row];
  return shape.both_ways ? tokens : rows.prefixes.empty() ? 0 : std::min(rows.prefixes[row], tokens);
}

// The last key that a query sees beyond any prefix: its own, or its span's last. Both are tokens of the pack.
inline int64_t last_key_of(const PackedRows& rows, int64_t query) {
  const auto span = std::ranges::upper_bound(rows.spans, query, {}, &TokenSpan::end);
  return span != rows.spans.end() && span->begin <= query ? span->end - 1 : query;
}

inline RotaryShape rotation_of(const HeadNorms& norms) {
  return {norms.query_heads + norms.key_heads, norms.query.weight.numel()};
}

inline fused::AdamFactors factors_of(const AdamStep& step) {
  const auto steps = static_cast<double>(step.step);
  return {
      .gradient_scale = static_cast<float>(step.gradient_scale),
      .decay = static_cast<float>(1 - step.learning_rate * step.weight_decay),
      .one_minus_beta1 = static_cast<float>(1 - step.beta1),
      .beta2 = static_cast<float>(step.beta2),
      .one_minus_beta2 = static_cast<float>(1 - step.beta2),
      .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(step.beta2, steps))),
      .epsilon = static_cast<float>(step.epsilon),
      .step_size = static_cast<float>(step.learning_rate / (1 - std::pow(step.beta1, steps))),
  };
}

// How many rows copy_rows() and add_rows() move.
inline int64_t moved_rows(const Tensor& to_rows, const Tensor& from, const Tensor& from_rows) {
  return (to_rows.defined() ? to_rows : from_rows.defined() ? from_rows : from).size(0);
}

}  // namespace shardfit::ops
