// What mixtures of experts differ in, for their descriptions and for the kernels.
#pragma once

#include <cstdint>
#include <limits>

namespace shardfit {

constexpr int64_t kMaxExpertClusters = 64;

// How a router's logits pick a token's experts, and weigh them. Of equal candidates the first is picked.
struct RouterRule {
  int64_t picks = 1;      // For each token.
  bool sigmoid = false;   // The scores are the logits' sigmoids, and not their softmax.
  bool normalize = true;  // The picked scores are divided by their sum.
  double scale = 1;       // On the weights.
  // The experts form equal clusters. Picks come from the `open_clusters` whose two best candidates have the best sums.
  int64_t clusters = 1;
  int64_t open_clusters = 1;

  friend bool operator==(const RouterRule&, const RouterRule&) = default;
};

// An expert's activation: (up + up_offset) gate sigmoid(sharpness gate), after gate is cut off at `limit`, and up at
// plus and minus that. The default is SwiGLU.
struct ExpertGate {
  double sharpness = 1;
  double limit = std::numeric_limits<double>::infinity();
  double up_offset = 0;
  bool interleaved = false;  // Gate and up alternate, and do not lie in halves.

  friend bool operator==(const ExpertGate&, const ExpertGate&) = default;
};

}  // namespace shardfit
