// What the replay of a failed step has found, and the message that tells the user.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.h"

namespace shardfit {

// One rank's first tensor that is not finite.
struct Finding {
  enum class Kind { kWeight, kActivation, kActivationGradient, kWeightGradient };

  Kind kind = Kind::kWeight;
  int64_t station = 0;            // How far into the step. The same place has the same number on every rank.
  std::string tensor;             // With its layer. Of a gradient, what it is the gradient of.
  std::string fault;              // "NaN" or "infinity".
  std::vector<std::string> rows;  // Those in which it is not finite; for a weight or its gradient, the sweep's.

  bool is_backward() const { return kind == Kind::kActivationGradient || kind == Kind::kWeightGradient; }
  std::pair<bool, int64_t> order() const { return {is_backward(), station}; }  // The least is the cause.
};

// For the exchange between ranks.
std::string to_text(const std::optional<Finding>& finding);
std::optional<Finding> finding_from(const std::string& text);

struct FailedStep {
  int64_t step = 0;
  int64_t failures = 0;  // Since the last update. 0: the run ends for another reason, without any update.
  int64_t updates = 0;
  DType compute = DType::kFloat32;
  double loss_scale = 1;
  bool scale_is_dynamic = false;
  bool scale_can_shrink = false;
  bool failed_again = true;                      // In the replay.
  std::vector<std::optional<Finding>> findings;  // By rank.
  std::vector<std::string> rows;                 // All of the step's.
};

std::string explain(const FailedStep& failed);

}  // namespace shardfit
