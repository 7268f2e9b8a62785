// The one way to watch a step from outside. This class sees nothing; the diagnosis and the tests' faults derive from
// it.
//
// All calls but start_step() come from the compute stream. All ranks make the same calls in the same order, whatever
// rows they have.
#pragma once

#include "model/decoder.h"

namespace shardfit {

class Observer {
 public:
  enum class Way { kForward, kBackward };  // In a backward the tensors are gradients, and `name` says of what.

  virtual ~Observer() = default;

  virtual void start_step(int64_t /*step*/) {}  // While the compute stream has no work of a step.
  virtual void start_sweep(const Batch&) {}
  virtual void see_weights(Unit, const UnitTensors&) {}
  virtual void see_gradient(Unit, const Tensor&) {}                                   // Before it is reduced.
  virtual void see_tokens(Way, const char* /*name*/, const Tensor&) {}                // [tokens, ...]
  virtual void see_targets(Way, const char* /*name*/, const std::vector<Tensor>&) {}  // Each [targets, ...]

  // What is to be shown the tensors within this step of a layer, or null.
  virtual const LayerWatch* watch_layer(const LayerStep&) { return nullptr; }
};

}  // namespace shardfit
