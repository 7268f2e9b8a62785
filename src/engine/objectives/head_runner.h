// Queues the head's arithmetic with the groups that it needs. The model says which head it has:
//
//                  forward gives, for each target   backward takes
//   output layer   its log-probability              a weight on minus that
//   none           its vector, Head::normed()       that vector's gradient, in Head::normed_gradient()
#pragma once

#include "model/head.h"
#include "sweep/sweeper.h"

namespace shardfit {

class HeadRunner {
 public:
  HeadRunner(Stream& compute, const ModelContext& model, UnitRunner& units)
      : compute_(compute), layout_(model.layout), units_(units), head_(model) {}

  const Head* operator->() const { return &head_; }

  std::vector<Unit> units(bool for_backward) const;  // In order of use.

  void forward(const Swept& swept);

  // Every target has the weight `scale`. What the backward takes is complete once `after` fires.
  void backward(const Swept& swept, double scale, bool last, const Event& after = {});

 private:
  Stream& compute_;
  const ModelLayout& layout_;
  UnitRunner& units_;
  Head head_;
};

}  // namespace shardfit
