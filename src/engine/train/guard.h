// Keeps a value that is not finite from ever reaching the weights, and sets the loss scale.
#pragma once

#include <string>

#include "train/finding.h"
#include "train/loss_scaler.h"

namespace shardfit {

class Guard {
 public:
  // All that a checkpoint must hold of it.
  struct State {
    LossScaler::State scaler;
    int64_t failures = 0;  // Skipped steps since the last update that a smaller loss scale would not have saved.
  };

  struct Verdict {
    double loss_scale = 0;    // Of the step, for the log; 0 unless the job is in fp16.
    std::string skip_reason;  // Empty if the update is to be made.

    bool skips() const { return !skip_reason.empty(); }
  };

  Guard(const LossScaleSettings& settings, DType compute)
      : compute_(compute), scaler_(settings, compute), last_scaler_(scaler_) {}

  double loss_scale() const { return scaler_.scale(); }  // For the next step.
  Verdict judge(double loss, double gradient_norm);

  bool gives_up() const;  // So many steps in a row have failed that skipping cannot help.
  FailedStep last_step(int64_t step, int64_t updates) const;  // As far as the guard knows it.

  State state() const { return {scaler_.state(), failures_}; }
  void restore(const State& state);

 private:
  DType compute_;
  LossScaler scaler_;
  LossScaler last_scaler_;  // As it was for the last step.
  int64_t failures_ = 0;
};

}  // namespace shardfit
