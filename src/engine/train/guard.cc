#include "train/guard.h"

#include <fmt/core.h>

#include <cmath>

namespace shardfit {
namespace {

// One such step may be one bad row. With this many in a row the weights are at fault, and skipping cannot help.
constexpr int64_t kMostFailuresInARow = 3;

}  // namespace

Guard::Verdict Guard::judge(double loss, double gradient_norm) {
  const bool fp16 = compute_ == DType::kFloat16;
  last_scaler_ = scaler_;
  Verdict verdict{.loss_scale = fp16 ? scaler_.scale() : 0};
  if (!std::isfinite(loss)) {  // The scale plays no part in the forward, so it stays.
    verdict.skip_reason = "the loss is not finite";
    ++failures_;
  } else if (!std::isfinite(gradient_norm)) {
    verdict.skip_reason = fp16 ? fmt::format("the gradient overflowed fp16 at loss scale {:.10g}", scaler_.scale())
                               : "the gradient is not finite";
    if (!scaler_.can_shrink()) ++failures_;
    scaler_.observe(/*overflow=*/true);
  } else {
    failures_ = 0;
    scaler_.observe(/*overflow=*/false);
  }
  return verdict;
}

bool Guard::gives_up() const { return failures_ >= kMostFailuresInARow; }

FailedStep Guard::last_step(int64_t step, int64_t updates) const {
  return {.step = step,
          .failures = gives_up() ? failures_ : 0,
          .updates = updates,
          .compute = compute_,
          .loss_scale = last_scaler_.scale(),
          .scale_is_dynamic = last_scaler_.is_dynamic(),
          .scale_can_shrink = last_scaler_.can_shrink()};
}

void Guard::restore(const State& state) {
  scaler_.restore(state.scaler);
  failures_ = state.failures;
}

}  // namespace shardfit
