// The kinds of function that model families choose among, for their descriptions and for the kernels.
#pragma once

namespace shardfit {

enum class NormKind {
  kRms,
  kRmsPlusOne,  // The gain is 1 + weight.
  kLayer,       // Subtracts the mean, and has a bias.
};

enum class Activation {
  kSilu,
  kGeluTanh,
  kGelu,       // By the error function.
  kQuickGelu,  // x sigmoid(1.702 x)
};

constexpr float kQuickGeluSlope = 1.702F;

}  // namespace shardfit
