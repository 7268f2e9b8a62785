// The final norm, the output layer and the cross-entropy, on the scored tokens only and one vocabulary tile at a time.
//
// Call order: start, forward for each tile, add_loss; then, to train, backward for each tile, and finish.
#pragma once

#include "model/batch.h"
#include "model/context.h"

namespace shardfit {

class Head {
 public:
  explicit Head(const ModelContext& context);

  void start(const Batch& batch, const Tensor& norm_weights, const Tensor& x) const;  // x is [tokens, hidden].
  void forward(const Batch& batch, int64_t tile, const Tensor& weights) const;
  void add_loss(const Batch& batch, const Tensor& total) const;  // The sum over targets, to fp64 [1].

  // Of the summed loss times `scale`.
  void backward(const Batch& batch, int64_t tile, const Tensor& weights, const Tensor& gradient, double scale) const;
  void finish(const Batch& batch, const Tensor& norm_weights, const Tensor& norm_gradient, const Tensor& d_x) const;

 private:
  std::vector<Range> chunks(const Batch& batch) const;
  Tensor rows(const Tensor& flat, Range targets) const;  // [targets, hidden]
  Tensor logits(int64_t tile, Range targets) const;

  ModelContext context_;
  Tensor input_;
  Tensor normed_;
  Tensor gradient_;  // Of normed_, summed over tiles in fp32.
  Tensor log_sums_;
  Tensor picked_;
  Tensor logits_;
  Tensor panels_;
};

}  // namespace shardfit
