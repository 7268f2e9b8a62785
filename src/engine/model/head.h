// The final norm and what follows it, on the scored tokens only. An output layer goes one vocabulary tile at a time.
//
// Call order: start, forward for each tile; then, to train, backward for each tile, and finish. A reward model has
// score() and score_backward() in their place. An embedding model goes from start to finish, by way of normed() and
// normed_gradient().
#pragma once

#include "model/batch.h"
#include "model/context.h"
#include "plan/buffers.h"

namespace shardfit {

class Head {
 public:
  // The rows of sums(). A target's value is kPicked - kLogSum: its log-probability, or its score.
  enum Sum {
    kLogSum,  // The log of the sum of exp(logits).
    kPicked,  // The label's logit.
    kRival,   // The least that would make the label the model's first choice.
    kTotal,   // Of all logits.
    kWeight   // For the backward, from the caller: on minus the value.
  };

  explicit Head(const ModelContext& context);

  void start(const Batch& batch, const UnitTensors& norm, const Tensor& x) const;  // x is [tokens, hidden].
  void forward(const Batch& batch, int64_t tile, const Tensor& weights) const;

  // In place of forward(), to generate: writes the tile's columns of all[targets, vocabulary].
  void write_logits(const Batch& batch, int64_t tile, const Tensor& weights, const Tensor& all) const;

  // Of minus the sum of the values, times `scale`, and if `is_weighted` times each target's weight.
  void backward(const Batch& batch, int64_t tile, const UnitTensors& unit, double scale, bool is_weighted) const;

  void score(const Batch& batch, const UnitTensors& unit) const;
  void score_backward(const Batch& batch, const UnitTensors& unit, double scale) const;  // Always weighted.

  void finish(const Batch& batch, const UnitTensors& norm, const Tensor& d_x) const;

  // [targets, hidden]. The gradient is fp32.
  Tensor normed(const Batch& batch) const { return rows(normed_, {0, batch.targets}); }
  Tensor normed_gradient(const Batch& batch) const { return rows(gradient_, {0, batch.targets}); }

  // [kSumsPerTarget, targets], fp32.
  Tensor sums(const Batch& batch) const { return matrix_at(sums_, 0, kSumsPerTarget, batch.targets); }

 private:
  std::vector<Range> chunks(const Batch& batch) const;
  Tensor rows(const Tensor& flat, Range targets) const;  // [targets, hidden]
  Tensor logits(int64_t tile, Range targets) const;
  bool has_score_bias() const { return context_.spec.score && context_.spec.score->tensors.size() > 1; }
  ops::Dropout score_dropout(const Batch& batch) const;
  void write_tile(const Tensor& scores, Range targets, const Tensor& matrix) const;
  NormLayer final_norm(const UnitTensors& unit) const;

  ModelContext context_;
  Tensor input_;
  Tensor normed_;
  Tensor gradient_;  // Of normed_, summed over tiles in fp32.
  Tensor sums_;
  Tensor logits_;
};

}  // namespace shardfit
