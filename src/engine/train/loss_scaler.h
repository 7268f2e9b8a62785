// The factor on the loss that keeps fp16 gradients from vanishing. It follows DeepSpeed's DynamicLossScaler.
#pragma once

#include <cstdint>

#include "config/job.h"

namespace shardfit {

class LossScaler {
 public:
  struct State {
    double scale = 1;
    int64_t hysteresis = 1;  // The overflow that finds this at 1 halves the scale; earlier ones count it down.
    int64_t good_steps = 0;  // Since the last overflow.
  };

  // In any precision but fp16 the scale is 1, and fixed.
  LossScaler(const LossScaleSettings& settings, DType compute);

  double scale() const { return state_.scale; }
  bool is_dynamic() const { return settings_.fixed == 0; }
  bool can_shrink() const { return is_dynamic() && state_.scale > settings_.minimum; }

  void observe(bool overflow);

  const State& state() const { return state_; }
  void restore(const State& state);  // A fixed scale stays as it is.

 private:
  LossScaleSettings settings_;
  State state_;
};

}  // namespace shardfit
