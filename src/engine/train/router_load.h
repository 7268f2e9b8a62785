// How the routers spread a step's tokens over the experts, and the auxiliary loss that evens that out:
//
//   weight * E * the sum over experts of (its picks / N) (its scores / N),   N = tokens * layers with experts.
//
// The sums are over the whole step on all ranks, so the layout changes nothing. The loss's gradient needs all the
// picks, so they are counted before the step's first backward. For a model without experts every method does nothing.
#pragma once

#include <functional>

#include "model/experts.h"
#include "objectives/objective.h"

namespace shardfit {

class RouterLoad {
 public:
  RouterLoad(const RankContext& context, const ModelLayout& layout);

  const RouterTally* tally() const { return &tally_; }

  // With the loss, takes every sweep through the layers that would otherwise come after the first backward.
  void start_step(const DealtStep& dealt, Sweeper& sweeper);

  // Runs the forward that a sweep's backward follows.
  Swept before_backward(const std::function<Swept()>& forward);

  void finish_step();  // Before the step's sums are collected.

  // After that. Returns what the step's loss gains.
  double report(Metrics& metrics) const;

 private:
  void count(const std::function<void()>& forward);
  void share();

  RankContext context_;
  double weight_;
  int64_t experts_;
  int64_t picks_ = 0;  // Of each token.
  RouterTally tally_;
  Tensor sums_;  // The tally's picks and scores, padded for the collective.
  Tensor received_;
  Tensor on_host_;
  double gradient_scale_ = 1;
  bool shared_ = false;  // In this step.
};

}  // namespace shardfit
