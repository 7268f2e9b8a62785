// Takes a sweep through the layers' blocks: the norms, residuals, dropout, recomputation and tiles around each kind.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "model/branch.h"
#include "model/rotary.h"

namespace shardfit {

// What a layer does while it has the groups of one of its parts.
struct LayerStep {
  enum class Action { kForward, kRecompute, kBackward };

  int64_t layer = 0;
  int part = 0;
  Action action = Action::kForward;
  Unit unit;
};

// In order. They are the same on every rank, whatever it keeps, because gathering a unit is a collective.
std::vector<LayerStep> forward_steps(const ModelLayout& layout, int64_t layer);
std::vector<LayerStep> backward_steps(const ModelLayout& layout, int64_t layer);

class Decoder {
 public:
  explicit Decoder(const ModelContext& context);

  void prepare() const;  // Once, on the compute stream.

  // Before a sweep's first layer. See RotaryTables::compose().
  void compose_positions(const std::vector<Tensor>& axes) const { rotary_.compose(axes); }

  // x and y are [tokens, hidden]. The forward steps write y. The backward steps turn it from the gradient of the
  // layer's output into that of x.
  void run(const LayerStep& step, const Batch& batch, const UnitTensors& unit, const Tensor& x, const Tensor& y,
           const LayerWatch* watch = nullptr) const;

 private:
  ModelContext context_;
  Projector projector_;
  RotaryTables rotary_;
  std::vector<Tensor> buffers_;
  std::vector<std::array<std::unique_ptr<BranchRunner>, 2>> runners_;  // By layer and Side.
};

}  // namespace shardfit
