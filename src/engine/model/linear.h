// Linear layers with their LoRA adapters:  y = x W' + bias + the sum of scale * dropout(x) A' B'.
#pragma once

#include <vector>

#include "model/context.h"

namespace shardfit {

// Views of weights, and of the gradients that are wanted. The other tensors are undefined.
struct Linear {
  struct Adapter {
    Range outputs;  // The columns of y that it adds to.
    Range ranks;    // Its rows of `a`.
    double scale = 0;
    std::uint32_t site = 0;
    Tensor b;  // [outputs, rank]
    Tensor d_b;
  };

  Tensor matrix;  // [out, in]; a transposed view where the family stores it the other way, and so is its gradient.
  Tensor bias;
  Tensor d_matrix;
  Tensor d_bias;
  std::vector<Adapter> adapters;
  Tensor a;  // [all their ranks, in]: the A of every adapter, so that one product with x serves them all.
  Tensor d_a;
  int64_t ranks_before = 0;  // Of the adapters of the layer's earlier linear layers.
};

// What the adapters of one linear layer need for some tokens.
struct AdapterPass {
  Tensor keys;    // The dropout keys of the rows of x. Undefined outside training.
  Tensor narrow;  // x A', [tokens, all their ranks], from the forward for the backward.
};

class Projector {
 public:
  // The backward is in two parts, in either order, because x may be at hand only after its gradient is. Both read d_y.
  // It holds the projector's scratch, and so lasts only until the next backward().
  class Backward {
   public:
    void input_gradient(const Tensor& d_x, ops::Into into = ops::Into::kReplace) const;
    void add_weight_gradients(const Tensor& x) const;  // x may be undefined if nothing is trained.

   private:
    friend Projector;
    Backward(const Projector& projector, Tensor d_y, const Linear& linear, AdapterPass pass, ops::Into into_gradients);

    const Projector& projector_;
    const Linear& linear_;
    Tensor d_y_;
    AdapterPass pass_;
    ops::Into into_gradients_;  // Those of matrices; a bias's is always added to.
    Tensor d_narrow_;           // The gradient of x A', [tokens, all ranks].
  };

  explicit Projector(const ModelContext& context);

  void forward(const Tensor& y, const Tensor& x, const Linear& linear, ops::Into into, const AdapterPass& pass) const;
  // Of the forward, only what the backward needs.
  void fill_narrow(const Tensor& x, const Linear& linear, const AdapterPass& pass) const;
  Backward backward(const Tensor& d_y, const Linear& linear, const AdapterPass& pass, ops::Into into_gradients) const {
    return {*this, d_y, linear, pass, into_gradients};
  }

 private:
  // Adapters that see the same input: all of a linear layer's or, since each has a dropout mask of its own, just one.
  struct Sharers {
    Range ranks;
    ops::Dropout mask;
  };

  std::vector<Sharers> sharers_of(const Linear& linear, const Tensor& keys) const;
  Tensor dropped(const Tensor& x, const ops::Dropout& mask) const;  // x itself, or scratch.

  double dropout_;
  Tensor d_narrow_;
  Tensor dropped_;
};

}  // namespace shardfit
