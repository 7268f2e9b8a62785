// One step of training, from its examples to the update. Every method is a collective.
#pragma once

#include "train/guard.h"
#include "train/rank.h"

namespace shardfit {

// Over all ranks, and the same on each.
struct Measured {
  double loss = 0;
  double gradient_norm = 0;
  double gradient_scale = 1;  // The stored gradient is this many times too large.
  std::vector<int64_t> rank_tokens;
  double flops = 0;  // Without recomputation.
  Metrics metrics;
  std::optional<double> watched;  // For a divergence: mostly the loss.
};

class Step {
 public:
  struct Outcome {
    Measured measured;
    Guard::Verdict verdict;
  };

  // The arguments outlive the object.
  Step(Rank& rank, Objective& objective, Guard& guard) : rank_(rank), objective_(objective), guard_(guard) {}

  Outcome run(const RowList& examples, int64_t step, double learning_rate);  // `step` counts from 1.

  // All of that but the decision and the update. Leaves every stream idle.
  Measured compute_gradient(const RowList& examples, int64_t step, double loss_scale);

 private:
  double run_round(const Deal& deal, Range sweeps, bool last);

  Rank& rank_;
  Objective& objective_;
  Guard& guard_;
};

}  // namespace shardfit
