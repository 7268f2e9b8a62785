// Linear layers with their LoRA adapters:  y = x W' + bias + the sum of scale * dropout(x) A' B'.
#pragma once

#include <vector>

#include "model/context.h"

namespace shardfit {

// Views of weights, and of the gradients that are wanted. The other tensors are undefined.
struct Linear {
  struct Adapter {
    Range outputs;  // The columns of y that it adds to.
    double scale = 0;
    std::uint32_t site = 0;
    Tensor a;  // [rank, in]
    Tensor b;  // [outputs, rank]
    Tensor d_a;
    Tensor d_b;
  };

  Tensor matrix;  // [out, in]; a transposed view where the family stores it the other way, and so is its gradient.
  Tensor bias;
  Tensor d_matrix;
  Tensor d_bias;
  ops::Into into_d_matrix = ops::Into::kAdd;
  std::vector<Adapter> adapters;
};

// `keys` are the dropout keys of the rows of x, and undefined outside training.
class Projector {
 public:
  explicit Projector(const ModelContext& context);

  void forward(const Tensor& y, const Tensor& x, const Linear& linear, ops::Into into, const Tensor& keys) const;

  // The backward is in two parts, because x may be at hand only after its gradient is.
  void input_gradient(const Tensor& d_x, const Tensor& d_y, const Linear& linear, const Tensor& keys) const;
  void add_weight_gradients(const Tensor& d_y, const Tensor& x, const Linear& linear, const Tensor& keys) const;

 private:
  // These return scratch, which the next call overwrites.
  Tensor dropped(const Tensor& x, const Linear::Adapter& adapter, const Tensor& keys) const;
  Tensor narrowed(const Tensor& wide, const Tensor& matrix, double scale) const;

  double dropout_;
  Tensor narrow_;
  Tensor dropped_;
};

}  // namespace shardfit
