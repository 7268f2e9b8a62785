#include "checkpoint/loss_trend.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace shardfit {
namespace {

constexpr double kTrendSteps = 10;
constexpr double kJitterSteps = 100;     // Over fewer, the low point would be a calm that came by luck.
constexpr double kNoiseInJitters = 1.5;  // For independent losses, 7 standard deviations of the mean.
constexpr double kRelativeRise = 0.5;

void blend(double& mean, double value, int64_t count, double window) {
  mean += (value - mean) / std::min(static_cast<double>(count), window);
}

}  // namespace

void LossTrend::add(int64_t step, double loss, double least_rise) {
  if (steps > 0) blend(jitter, std::abs(loss - last), steps, kJitterSteps);
  blend(mean, loss, ++steps, kTrendSteps);
  last = loss;

  const double doubt = std::sqrt(std::max(1.0, kTrendSteps / steps));  // A mean of few steps may be low by luck.
  const double noise = doubt * std::max(least_rise / 2, kNoiseInJitters * jitter);
  const double margin = std::max(2 * noise, doubt * kRelativeRise * mean);
  if (steps == 1 || mean + margin < low.mean + low.margin) low = {step, mean, noise, margin};

  if (mean <= low.mean + low.margin / 2) {
    diverged_step = 0;
  } else if (mean > low.mean + low.margin && !has_diverged()) {
    diverged_step = step;
  }
}

std::string LossTrend::describe(std::string_view subject) const {
  return fmt::format("{} has climbed from {:.3g} around step {} to {:.3g}", subject, low.mean, with_commas(low.step),
                     mean);
}

}  // namespace shardfit
