// AdamW on this rank's share of the masters.
//
// The device updates what it holds all the state of. The host's cores update the rest at the same time, a chunk at a
// time, with the copies of the chunks before and after it under way.
#pragma once

#include "config/job.h"
#include "ops/ops.h"
#include "zero/gradients.h"
#include "zero/weights.h"

namespace shardfit {

class Optimizer {
 public:
  Optimizer(const RankContext& context, Weights& weights, const Gradients& gradients,
            const OptimizerSettings& settings);

  int64_t updates() const { return updates_; }

  // Clips by the global `gradient_norm`, which is finite, and queues the update. Every stream must be idle: that is so
  // once the norm is known. Each group is published as it is done, so the next step can start before the last is.
  void update(double learning_rate, double gradient_norm);

 private:
  struct Operands {
    Tensor masters;
    Tensor first_moment;
    Tensor second_moment;
    Tensor gradient;
  };

  Event update_group(int group, const ops::AdamStep& step);
  void apply(int group, int64_t offset, const Operands& operands, const ops::AdamStep& step) const;

  RankContext context_;
  Weights& weights_;
  const Gradients& gradients_;
  OptimizerSettings settings_;
  TieredArray first_moments_;
  TieredArray second_moments_;
  int64_t updates_ = 0;
};

}  // namespace shardfit
