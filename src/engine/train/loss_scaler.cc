#include "train/loss_scaler.h"

#include <algorithm>
#include <cmath>

namespace shardfit {
namespace {

// A gradient that is exactly 0 never overflows, and the scale must stay a finite float all the same.
constexpr double kLargestScale = 0x1p64;

}  // namespace

LossScaler::LossScaler(const LossScaleSettings& settings, DType compute) : settings_(settings) {
  if (compute != DType::kFloat16) settings_.fixed = 1;
  state_ = {.scale = is_dynamic() ? std::exp2(static_cast<double>(settings.initial_power)) : settings_.fixed,
            .hysteresis = settings.hysteresis};
}

void LossScaler::observe(bool overflow) {
  if (!is_dynamic()) return;
  if (overflow) {
    state_.good_steps = 0;
    if (state_.hysteresis > 1) {
      --state_.hysteresis;
    } else if (can_shrink()) {
      state_.scale = std::max(state_.scale / 2, settings_.minimum);
    }
    return;
  }
  const bool grows = state_.good_steps > 0 && state_.good_steps % settings_.window == 0;
  if (grows) state_.scale = std::min(2 * state_.scale, kLargestScale);
  if (grows || settings_.consecutive_hysteresis) state_.hysteresis = settings_.hysteresis;
  ++state_.good_steps;
}

void LossScaler::restore(const State& state) {
  if (is_dynamic()) state_ = state;
}

}  // namespace shardfit
