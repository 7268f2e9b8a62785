// The forward and backward of one kind of mixer or feed-forward. The Decoder does the rest: norms, residuals, dropout,
// recomputation and tiles.
//
//   forward   project() on each tile, mix() on the pass, output() on each tile
//   backward  output_backward() on each tile, mix_backward() on the pass, project_backward() on each tile
//
// A feed-forward has no mix(), and each tile goes through all of it at once. Its recomputation is project() alone,
// unless a norm follows. Where it has further parts, all tiles of a sweep go through one before the next is gathered:
//
//   forward   project() and output();  forward_part() for parts 1, 2, ...
//   backward  project() if recomputed;  backward_part() for ..., 2, 1;  output_backward() and project_backward()
#pragma once

#include <functional>
#include <memory>

#include "model/batch.h"
#include "model/layer_weights.h"

namespace shardfit {

// For a diagnosis. `values` are [tokens, ...], from `first_token` of the sweep. Stations rise in the order of
// computing.
using LayerWatch = std::function<void(int station, const char* name, const Tensor& values, int64_t first_token)>;
constexpr int kStationsOfALayer = 64;

// One part of one layer, while its groups are at hand.
struct LayerCall {
  const ModelContext& context;
  const std::vector<Tensor>& buffers;  // Flat, as ModelLayout::buffers lists them.
  const Projector& projector;
  int64_t layer;
  int part;
  bool backward;
  std::array<BranchWeights, 2> weights;  // By Side.
  const LayerWatch* watch;               // May be null.

  const LayerLayout& layout() const { return context.layout.layers[layer]; }
  bool kept() const { return layer >= std::ssize(context.layout.layers) - context.kept_layers; }
};

// Some tokens of one pass in one branch, with all that its kind described, by handle.
struct BranchWork {
  const LayerCall& call;
  Side side;
  const Batch::Pass& pass;
  int64_t pass_index;  // Within the sweep.
  Range tile;          // Within the pass.
  // For the gradient of a matrix or a stack, all of which must be written. Every other gradient is added to.
  ops::Into into_gradients = ops::Into::kAdd;

  int64_t tokens() const { return tile.size(); }
  Tensor of_tile(const Tensor& of_pass) const;  // Of positions or keys; undefined stays so.
  ops::Dropout dropout(double probability, Site site) const;

  const NormLayer& norm(NormId id) const { return weights().norms.at(id); }
  const Weight& weight(WeightId id) const { return weights().others.at(id); }

  // Linear layers, with their adapters.
  void forward(const Tensor& y, const Tensor& x, LinearId id, ops::Into into = ops::Into::kReplace) const;
  Projector::Backward backward(const Tensor& d_y, LinearId id) const;
  // For a linear layer of a feed-forward's output(): makes what its adapters' backward needs, if output() was left out.
  void catch_up(const Tensor& x, LinearId id) const;

  Tensor operator[](BufferId id) const;            // [tokens, width], or [fixed] if it has no width.
  Tensor flat(BufferId id) const;                  // All of a scratch buffer.
  Tensor cached(BufferId id, int64_t slot) const;  // Flat: one sequence's, in this layer.
  void show(BufferId id) const;                    // To the diagnosis. In a backward it holds a gradient.

  const BranchSpec& branch() const;
  const BranchWeights& weights() const { return call.weights[static_cast<int>(side)]; }
  BranchWork on(Range tokens) const { return {call, side, pass, pass_index, tokens, into_gradients}; }
  BranchWork whole_pass() const { return on({0, pass.tokens}); }
};

// Tensors are [work.tokens(), hidden]. No call may write to `normed` or `d_y`.
class BranchRunner {
 public:
  virtual ~BranchRunner() = default;

  virtual void prepare(const ModelContext& /*context*/) const {}  // Once, before all else.

  virtual void project(const BranchWork& work, const Tensor& normed) const = 0;
  virtual void output(const BranchWork& work, const Tensor& y, ops::Into into) const = 0;
  virtual void output_backward(const BranchWork& work, const Tensor& d_y) const = 0;
  // Writes d_normed. `normed` is undefined if nothing in the part is trained.
  virtual void project_backward(const BranchWork& work, const Tensor& normed, const Tensor& d_normed) const = 0;

  // Mixers.
  virtual void mix(const BranchWork& /*work*/) const {}
  virtual void mix_backward(const BranchWork& /*work*/) const {}
  // In generation, in place of mix(): `work` has the fresh tokens of one row.
  virtual void mix_cached(const BranchWork& /*work*/, const CachedRow& /*row*/) const {}

  // Feed-forwards of several parts. The forward adds to y.
  virtual void forward_part(const BranchWork& /*work*/, const Tensor& /*y*/) const {}
  virtual void backward_part(const BranchWork& /*work*/, const Tensor& /*d_y*/) const {}
};

}  // namespace shardfit
