#include "model/linear.h"

namespace shardfit {
namespace {

using ops::Into;

Tensor columns(const Tensor& matrix, Range range) { return matrix.narrow(1, range.begin, range.size()); }

}  // namespace

Projector::Projector(const ModelContext& context)
    : dropout_(context.layout.adapter_dropout),
      narrow_(context.activations("adapter_narrow")),
      dropped_(context.activations("adapter_dropped")) {}

Tensor Projector::dropped(const Tensor& x, const Linear::Adapter& adapter, const Tensor& keys) const {
  const ops::Dropout mask{dropout_, keys, adapter.site};
  if (!mask.active()) return x;
  Tensor result = matrix_at(dropped_, 0, x.size(0), x.size(1));
  ops::dropout(result, x, mask, Into::kReplace);
  return result;
}

// scale * wide * matrix, [tokens, rank].
Tensor Projector::narrowed(const Tensor& wide, const Tensor& matrix, double scale) const {
  const Tensor result = matrix_at(narrow_, 0, wide.size(0), matrix.size(1));
  ops::matmul(result, wide, matrix, Into::kReplace);
  return result.mul_(scale);
}

void Projector::forward(const Tensor& y, const Tensor& x, const Linear& linear, Into into, const Tensor& keys) const {
  ops::matmul(y, x, linear.matrix.t(), into);
  if (linear.bias.defined()) ops::add_bias(y, linear.bias);
  for (const Linear::Adapter& adapter : linear.adapters) {
    const Tensor narrow = narrowed(dropped(x, adapter, keys), adapter.a.t(), adapter.scale);
    ops::matmul(columns(y, adapter.outputs), narrow, adapter.b.t(), Into::kAdd);
  }
}

void Projector::input_gradient(const Tensor& d_x, const Tensor& d_y, const Linear& linear, const Tensor& keys) const {
  ops::matmul(d_x, d_y, linear.matrix, Into::kReplace);
  for (const Linear::Adapter& adapter : linear.adapters) {
    const Tensor d_narrow = narrowed(columns(d_y, adapter.outputs), adapter.b, adapter.scale);
    if (const ops::Dropout mask{dropout_, keys, adapter.site}; mask.active()) {
      const Tensor d_dropped = matrix_at(dropped_, 0, d_x.size(0), d_x.size(1));
      ops::matmul(d_dropped, d_narrow, adapter.a, Into::kReplace);
      ops::dropout(d_x, d_dropped, mask, Into::kAdd);
    } else {
      ops::matmul(d_x, d_narrow, adapter.a, Into::kAdd);
    }
  }
}

void Projector::add_weight_gradients(const Tensor& d_y, const Tensor& x, const Linear& linear,
                                     const Tensor& keys) const {
  if (linear.d_matrix.defined() && linear.d_matrix.is_contiguous()) {
    ops::matmul(linear.d_matrix, d_y.t(), x, linear.into_d_matrix);
  } else if (linear.d_matrix.defined()) {
    ops::matmul(linear.d_matrix.t(), x.t(), d_y, linear.into_d_matrix);
  }
  if (linear.d_bias.defined()) ops::bias_backward(linear.d_bias, d_y);
  for (const Linear::Adapter& adapter : linear.adapters) {
    const Tensor input = dropped(x, adapter, keys);
    const Tensor d_output = columns(d_y, adapter.outputs);
    ops::matmul(adapter.d_b, d_output.t(), narrowed(input, adapter.a.t(), adapter.scale), Into::kAdd);
    ops::matmul(adapter.d_a, narrowed(d_output, adapter.b, adapter.scale).t(), input, Into::kAdd);
  }
}

}  // namespace shardfit
