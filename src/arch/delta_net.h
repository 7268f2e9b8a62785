// A gated DeltaNet as a mixer:  out(norm(delta_rule(silu(convolve(q, k, v)), b, a)) * silu(z)).
// engine/model/delta_net.cc computes it, and engine/ops/delta_rule.h has the formulas.
#pragma once

#include <string>

#include "arch/description.h"

namespace shardfit {

struct DeltaNetSpec {
  std::string module;  // That holds all its tensors.
  DeltaShape shape;
  int64_t taps = kConvolutionTaps;

  static constexpr LinearId kIn{0}, kOut{1};
  static constexpr NormId kNorm{0};
  static constexpr WeightId kTaps{0}, kLogRates{1}, kBiases{2};
  static constexpr BufferId kProjected{0}, kRead{1}, kConvolved{2}, kGated{3}, kStates{4}, kHistory{5};

  int64_t projected_width() const { return shape.channels() + shape.values_width() + 2 * shape.value_heads; }

  void describe(const Describer& to) const;
};

}  // namespace shardfit
