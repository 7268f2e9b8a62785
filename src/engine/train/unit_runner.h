// Queues the model's arithmetic with the groups that it needs: here it meets the sharded state.
#pragma once

#include <functional>
#include <vector>

#include "model/context.h"
#include "zero/gradients.h"
#include "zero/weights.h"

namespace shardfit {

class Probe;

class UnitRunner {
 public:
  using Task = std::function<void(const UnitTensors&)>;

  UnitRunner(Stream& compute, Weights& trained, Weights& frozen, Gradients& gradients)
      : compute_(compute), trained_(trained), frozen_(frozen), gradients_(gradients) {}

  // Announces the units of the next calls to forward() and backward(), so that they are gathered ahead.
  void expect(const std::vector<Unit>& units);

  // These queue `task` on the compute stream. `last` says that this step adds no more to the unit's gradient.
  Event forward(Unit unit, const Event& after, Task task);
  Event backward(Unit unit, bool last, const Event& after, Task task);
  Event backward_into_blank(Unit unit, bool last, const Event& after, Task task);  // It heeds UnitTensors::blank.
  Event backward_without_weights(Unit unit, bool last, Task task);

  // From now on each task's weights and gradient are shown to `probe`; null ends that.
  void attach(Probe* probe) { probe_ = probe; }

  // For tests: from now on this element of a trained group's gradient is made infinite. Group -1 ends that.
  struct Element {
    int group = -1;
    int64_t offset = 0;
  };
  void poison(Element element) { poisoned_ = element; }

 private:
  Event run(Unit unit, UnitTensors tensors, Event after, Task task);
  Event with_gradient(Unit unit, Unit weights, bool last, const Event& after, Task task);

  Stream& compute_;
  Weights& trained_;
  Weights& frozen_;
  Gradients& gradients_;
  Probe* probe_ = nullptr;
  Element poisoned_;
};

}  // namespace shardfit
