// Queues the head's arithmetic with the groups that it needs. The model says which head it has:
//
//                  forward gives, for each target   backward takes
//   output layer   its log-probability              a weight on minus that
//   score head     its score                        the same
//   none           its vector, Head::normed()       that vector's gradient, in Head::normed_gradient()
#pragma once

#include <functional>

#include "model/head.h"
#include "sweep/sweeper.h"

namespace shardfit {

// A view of Head::sums() on the host.
struct TargetScores {
  const float* log_sums;
  const float* picked;
  const float* rivals;
  const float* totals;
  float* weights;

  double value(int64_t target) const { return static_cast<double>(picked[target]) - log_sums[target]; }
  bool is_first_choice(int64_t target) const { return picked[target] >= rivals[target]; }
  void skip(int64_t count) {
    *this = {log_sums + count, picked + count, rivals + count, totals + count, weights + count};
  }
};

class HeadRunner {
 public:
  HeadRunner(const RankContext& rank, const ModelContext& model, UnitRunner& units);

  const Head* operator->() const { return &head_; }

  std::vector<Unit> units(bool for_backward) const;  // In order of use.

  void forward(const Swept& swept);

  // Queues `task` on the host, with the values of the last forward. The caller does not wait for it.
  void judge(const SharedBatch& batch, std::function<void(const TargetScores&)> task);

  // With the weights that the task has written, times `scale`.
  void backward_with_weights(const Swept& swept, double scale, bool last);

  // Every target has the weight `scale`. What the backward takes is complete once `after` fires.
  void backward(const Swept& swept, double scale, bool last, const Event& after = {}) {
    queue_backward(swept, scale, /*is_weighted=*/false, last, after);
  }

 private:
  void queue_backward(const Swept& swept, double scale, bool is_weighted, bool last, const Event& after);
  Tensor on_host(const Batch& batch) const { return matrix_at(host_sums_, 0, kSumsPerTarget, batch.targets); }

  Streams& streams_;
  const ModelLayout& layout_;
  UnitRunner& units_;
  Head head_;
  Tensor host_sums_;
  Event judged_;
};

}  // namespace shardfit
