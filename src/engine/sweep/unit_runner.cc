#include "sweep/unit_runner.h"

namespace shardfit {
namespace {

UnitRunner::Task starting_from_zeros(UnitRunner::Task task) {
  return [task = std::move(task)](const UnitTensors& tensors) { task(tensors.ready_to_add()); };
}

}  // namespace

void UnitRunner::expect(const std::vector<Unit>& units) {
  for (const Unit unit : units) {
    if (unit.trained >= 0) trained_.expect({unit.trained});
    if (unit.frozen >= 0) frozen_.expect({unit.frozen});
  }
}

Event UnitRunner::run(Unit unit, UnitTensors tensors, Event after, Task task) {
  const auto acquire = [&after](Weights& weights, int group) {
    if (group < 0) return Tensor();
    const Lease lease = weights.acquire(group);
    after += lease.ready;
    return lease.tensor;
  };
  tensors.trained = acquire(trained_, unit.trained);
  tensors.frozen = acquire(frozen_, unit.frozen);
  Event done = compute_.run(after, [task = std::move(task), tensors] { task(tensors); });
  if (unit.trained >= 0) trained_.release(done);
  if (unit.frozen >= 0) frozen_.release(done);
  return done;
}

Event UnitRunner::with_gradient(Unit unit, Unit weights, bool last, const Event& after, Task task) {
  if (!unit.is_trained()) return run(weights, {}, after, std::move(task));
  const auto [lease, blank] = gradients_.open(unit.trained);
  Event done = run(weights, {.gradient = lease.tensor, .blank = blank}, after + lease.ready,
                   [this, unit, task = std::move(task)](const UnitTensors& tensors) {
                     task(tensors);
                     observer_->see_gradient(unit, tensors.gradient);
                   });
  gradients_.close(unit.trained, done, last);
  return done;
}

Event UnitRunner::forward(Unit unit, const Event& after, Task task) {
  return run(unit, {}, after, [this, unit, task = std::move(task)](const UnitTensors& tensors) {
    observer_->see_weights(unit, tensors);
    task(tensors);
  });
}

Event UnitRunner::backward(Unit unit, bool last, const Event& after, Task task) {
  return with_gradient(unit, unit, last, after, starting_from_zeros(std::move(task)));
}

Event UnitRunner::backward_into_blank(Unit unit, bool last, const Event& after, Task task) {
  return with_gradient(unit, unit, last, after, std::move(task));
}

Event UnitRunner::backward_without_weights(Unit unit, bool last, Task task) {
  return with_gradient(unit, {}, last, {}, starting_from_zeros(std::move(task)));
}

}  // namespace shardfit
