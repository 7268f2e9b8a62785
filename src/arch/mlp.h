// The dense feed-forward:  out(f(gate) * up),  or  out(f(in)).  engine/model/mlp.cc computes it.
#pragma once

#include <string>
#include <vector>

#include "arch/description.h"

namespace shardfit {

struct MlpSpec {
  int64_t width = 0;            // That the last matrix reads.
  std::vector<std::string> in;  // The gate and up, or one module that gives all.
  std::string out;
  bool bias = false;
  bool gated = true;
  Activation activation = Activation::kSilu;

  static constexpr LinearId kIn{0}, kOut{1};
  static constexpr BufferId kProjected{0}, kActivated{1};

  int64_t in_width() const { return gated ? 2 * width : width; }

  void describe(const Describer& to) const;
};

}  // namespace shardfit
