// Queues the model's arithmetic with the groups that it needs: here it meets the sharded state.
#pragma once

#include <functional>
#include <vector>

#include "sweep/observer.h"
#include "zero/gradients.h"
#include "zero/weights.h"

namespace shardfit {

class UnitRunner {
 public:
  using Task = std::function<void(const UnitTensors&)>;

  UnitRunner(Stream& compute, Weights& trained, Weights& frozen, Gradients& gradients, Observer& observer)
      : compute_(compute), trained_(trained), frozen_(frozen), gradients_(gradients), observer_(&observer) {}

  // Announces the units of the next calls to forward() and backward(), so that they are gathered ahead.
  void expect(const std::vector<Unit>& units);

  // These queue `task` on the compute stream. `last` says that this step adds no more to the unit's gradient.
  Event forward(Unit unit, const Event& after, Task task);
  Event backward(Unit unit, bool last, const Event& after, Task task);
  Event backward_into_blank(Unit unit, bool last, const Event& after, Task task);  // It heeds UnitTensors::blank.
  Event backward_without_weights(Unit unit, bool last, Task task);

  Observer& observer() const { return *observer_; }
  void show_to(Observer& observer) { observer_ = &observer; }  // Every stream must be idle.

 private:
  Event run(Unit unit, UnitTensors tensors, Event after, Task task);
  Event with_gradient(Unit unit, Unit weights, bool last, const Event& after, Task task);

  Stream& compute_;
  Weights& trained_;
  Weights& frozen_;
  Gradients& gradients_;
  Observer* observer_;
};

}  // namespace shardfit
