#include "model/linear.h"

#include <utility>

namespace shardfit {
namespace {

using ops::Into;

Tensor columns(const Tensor& matrix, Range range) { return matrix.narrow(1, range.begin, range.size()); }

}  // namespace

Projector::Projector(const ModelContext& context)
    : dropout_(context.layout.adapter_dropout),
      d_narrow_(context.activations("adapter_narrow")),
      dropped_(context.activations("adapter_dropped")) {}

std::vector<Projector::Sharers> Projector::sharers_of(const Linear& linear, const Tensor& keys) const {
  if (!ops::Dropout{dropout_, keys}.active()) return {{{0, linear.a.size(0)}, {}}};
  std::vector<Sharers> each;
  each.reserve(linear.adapters.size());
  for (const Linear::Adapter& adapter : linear.adapters)
    each.push_back({adapter.ranks, {dropout_, keys, adapter.site}});
  return each;
}

Tensor Projector::dropped(const Tensor& x, const ops::Dropout& mask) const {
  if (!mask.active()) return x;
  Tensor result = matrix_at(dropped_, 0, x.size(0), x.size(1));
  ops::dropout(result, x, mask, Into::kReplace);
  return result;
}

void Projector::fill_narrow(const Tensor& x, const Linear& linear, const AdapterPass& pass) const {
  if (linear.adapters.empty()) return;
  for (const auto& [ranks, mask] : sharers_of(linear, pass.keys)) {
    ops::matmul(columns(pass.narrow, ranks), dropped(x, mask), slice(linear.a, ranks).t(), Into::kReplace);
  }
}

void Projector::forward(const Tensor& y, const Tensor& x, const Linear& linear, Into into,
                        const AdapterPass& pass) const {
  ops::matmul(y, x, linear.matrix.t(), into);
  if (linear.bias.defined()) ops::add_bias(y, linear.bias.to(y.scalar_type()));  // A router's logits are fp32.
  fill_narrow(x, linear, pass);
  for (const Linear::Adapter& adapter : linear.adapters) {
    const Tensor narrow = columns(pass.narrow, adapter.ranks);
    ops::matmul(columns(y, adapter.outputs), narrow, adapter.b.t(), Into::kAdd, adapter.scale);
  }
}

Projector::Backward::Backward(const Projector& projector, Tensor d_y, const Linear& linear, AdapterPass pass,
                              Into into_gradients)
    : projector_(projector),
      linear_(linear),
      d_y_(std::move(d_y)),
      pass_(std::move(pass)),
      into_gradients_(into_gradients) {
  if (linear.adapters.empty()) return;
  d_narrow_ = matrix_at(projector.d_narrow_, 0, d_y_.size(0), linear.a.size(0));
  for (const Linear::Adapter& adapter : linear.adapters) {
    ops::matmul(columns(d_narrow_, adapter.ranks), columns(d_y_, adapter.outputs), adapter.b, Into::kReplace,
                adapter.scale);
  }
}

void Projector::Backward::input_gradient(const Tensor& d_x, Into into) const {
  ops::matmul(d_x, d_y_, linear_.matrix, into);
  if (linear_.adapters.empty()) return;
  for (const auto& [ranks, mask] : projector_.sharers_of(linear_, pass_.keys)) {
    if (mask.active()) {
      const Tensor d_dropped = matrix_at(projector_.dropped_, 0, d_x.size(0), d_x.size(1));
      ops::matmul(d_dropped, columns(d_narrow_, ranks), slice(linear_.a, ranks), Into::kReplace);
      ops::dropout(d_x, d_dropped, mask, Into::kAdd);
    } else {
      ops::matmul(d_x, columns(d_narrow_, ranks), slice(linear_.a, ranks), Into::kAdd);
    }
  }
}

void Projector::Backward::add_weight_gradients(const Tensor& x) const {
  const Into into = into_gradients_;
  if (linear_.d_matrix.defined() && linear_.d_matrix.is_contiguous()) {
    ops::matmul(linear_.d_matrix, d_y_.t(), x, into);
  } else if (linear_.d_matrix.defined()) {
    ops::matmul(linear_.d_matrix.t(), x.t(), d_y_, into);
  }
  if (linear_.d_bias.defined()) ops::bias_backward(linear_.d_bias, d_y_);
  if (linear_.adapters.empty()) return;
  for (const auto& [ranks, mask] : projector_.sharers_of(linear_, pass_.keys)) {
    ops::matmul(slice(linear_.d_a, ranks), columns(d_narrow_, ranks).t(), projector_.dropped(x, mask), into);
  }
  for (const Linear::Adapter& adapter : linear_.adapters) {
    ops::matmul(adapter.d_b, columns(d_y_, adapter.outputs).t(), columns(pass_.narrow, adapter.ranks), into,
                adapter.scale);
  }
}

}  // namespace shardfit
