// The final norm, the output layer and the cross-entropy, on the scored tokens only and one vocabulary tile at a time.
//
// Call order: start, forward for each tile, add_loss; then, to train, backward for each tile, and finish.
// A model without an output layer goes from start to finish, by way of normed() and normed_gradient().
#pragma once

#include "model/batch.h"
#include "model/context.h"

namespace shardfit {

class Head {
 public:
  explicit Head(const ModelContext& context);

  void start(const Batch& batch, const UnitTensors& norm, const Tensor& x) const;  // x is [tokens, hidden].
  void forward(const Batch& batch, int64_t tile, const Tensor& weights) const;
  void add_loss(const Batch& batch, const Tensor& total) const;  // The sum over targets, to fp64 [1].

  // In place of forward(), to generate: writes the tile's columns of all[targets, vocabulary].
  void write_logits(const Batch& batch, int64_t tile, const Tensor& weights, const Tensor& all) const;

  // Of the summed loss times `scale`.
  void backward(const Batch& batch, int64_t tile, const UnitTensors& unit, double scale) const;
  void finish(const Batch& batch, const UnitTensors& norm, const Tensor& d_x) const;

  // [targets, hidden]. The gradient is fp32.
  Tensor normed(const Batch& batch) const { return rows(normed_, {0, batch.targets}); }
  Tensor normed_gradient(const Batch& batch) const { return rows(gradient_, {0, batch.targets}); }

  // [targets], fp32, after the last tile's forward: the log of the sum of exp(logits), and the label's logit.
  Tensor log_sums(const Batch& batch) const { return slice(log_sums_, {0, batch.targets}); }
  Tensor picked(const Batch& batch) const { return slice(picked_, {0, batch.targets}); }

 private:
  std::vector<Range> chunks(const Batch& batch) const;
  Tensor rows(const Tensor& flat, Range targets) const;  // [targets, hidden]
  Tensor logits(int64_t tile, Range targets) const;
  void score(const Tensor& scores, Range targets, const Tensor& matrix) const;
  NormLayer final_norm(const UnitTensors& unit) const;

  ModelContext context_;
  Tensor input_;
  Tensor normed_;
  Tensor gradient_;  // Of normed_, summed over tiles in fp32.
  Tensor log_sums_;
  Tensor picked_;
  Tensor logits_;
};

}  // namespace shardfit
