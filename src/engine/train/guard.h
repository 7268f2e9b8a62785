// Stands between the loop and the objective, so that a value that is not finite never reaches the weights.
// All ranks hold the same loss and norm, so all decide alike.
#pragma once

#include <string>

#include "train/fault_injection.h"
#include "train/loss_scaler.h"
#include "train/objective.h"

namespace shardfit {

class Guard {
 public:
  // All that a checkpoint must hold of it.
  struct State {
    LossScaler::State scaler;
    int64_t failures = 0;  // Skipped steps since the last update that a smaller loss scale would not have saved.
  };

  struct Step {
    Measured measured;
    double loss_scale = 0;    // For the log; 0 unless the job is in fp16.
    std::string skip_reason;  // Empty if the update is to be made.

    bool skipped() const { return !skip_reason.empty(); }
  };

  explicit Guard(Objective& objective);  // It outlives the guard.

  // A collective. `step` counts from 1.
  Step compute_gradient(const RowList& examples, int64_t step);

  // So many steps in a row have failed that skipping cannot help.
  bool gives_up() const;

  // Why the run stops: when gives_up(), or when it ends with `updates` at 0. Runs the step that was just skipped
  // again, under a probe. A collective, with the same message on every rank.
  std::string diagnose(const RowList& examples, int64_t step, int64_t updates);

  State state() const { return {scaler_.state(), failures_}; }
  void restore(const State& state);

 private:
  bool is_fp16() const;
  void judge_first_loss(double loss) const;

  Objective& objective_;
  FaultInjection injection_;
  LossScaler scaler_;
  int64_t failures_ = 0;
  LossScaler last_scaler_;  // As it was for the last step.
};

}  // namespace shardfit
