// What the forms of the convolution and of the delta rule share.
#pragma once

#include <functional>

#include "ops/delta_rule.h"
#include "ops/dispatch.h"
#include "ops/fused_delta_arguments.h"

namespace shardfit::ops {

inline bool is_column_slice(const Tensor& x, at::ScalarType type, at::IntArrayRef sizes) {
  return has_type(x, {type}) && x.sizes() == sizes && (x.stride(1) == 1 || x.size(1) == 1);
}

// Whether these are the rows of that many tokens, each with a state of its own.
inline bool are_separate_rows(const PackedRows& rows, int64_t tokens) {
  const std::vector<int32_t>& bounds = rows.bounds;
  return !bounds.empty() && bounds.front() == 0 && bounds.back() == tokens &&
         std::ranges::adjacent_find(bounds, std::greater_equal()) == bounds.end() &&
         (bounds.size() == 2 || is(rows.device_bounds, at::kInt, {std::ssize(bounds)}));
}

inline fused::RowBounds device_rows(const PackedRows& rows) {
  const int64_t count = std::ssize(rows.bounds) - 1;
  return {count > 1 ? rows.device_bounds.const_data_ptr<int32_t>() : nullptr, count, rows.bounds.back()};
}

// The operands of either direction of the delta rule.
struct DeltaOperands {
  const Tensor& out;  // Or its gradient.
  const Tensor& qkv;
  const DeltaGates& gates;
  const PackedRows& rows;
  const DeltaShape& shape;
};

// Each backward returns the gradients of the log rates and of the biases, as fp32 [2,hv].
namespace portable {
void delta_rule(const DeltaOperands& x, const Tensor& state);
Tensor delta_rule_backward(const DeltaOperands& x);
}  // namespace portable

}  // namespace shardfit::ops
