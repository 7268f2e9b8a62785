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

  // In a backward, y is the gradient.
  struct Layer {
    const Decoder& decoder;
    Way way;
    int64_t index;
    Tensor x;
    Tensor y;

    void run(const Batch& batch, const UnitTensors& unit) const {
      way == Way::kForward ? decoder.forward(batch, index, unit, x, y) : decoder.backward(batch, index, unit, x, y);
    }
  };

  virtual ~Observer() = default;

  virtual void start_step(int64_t /*step*/) {}  // While the compute stream has no work of a step.
  virtual void start_sweep(const Batch&) {}
  virtual void see_weights(Unit, const UnitTensors&) {}
  virtual void see_gradient(Unit, const Tensor&) {}                                   // Before it is reduced.
  virtual void see_tokens(Way, const char* /*name*/, const Tensor&) {}                // [tokens, ...]
  virtual void see_targets(Way, const char* /*name*/, const std::vector<Tensor>&) {}  // Each [targets, ...]

  // Passes share a layer's inner buffers, so whoever wants to see those must run one pass at a time.
  virtual void run_layer(const Layer& layer, const Batch& batch, const UnitTensors& unit) { layer.run(batch, unit); }
};

}  // namespace shardfit
