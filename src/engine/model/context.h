// What the parts of the model share.
//
// They know nothing of sharding. Each call is given a unit's whole groups, runs on the calling stream, and works in
// planned buffers.
#pragma once

#include <vector>

#include "device/memory.h"
#include "ops/ops.h"
#include "plan/layout.h"

namespace shardfit {

// Flat groups. Each is undefined if the unit has none.
struct UnitTensors {
  Tensor trained;  // In the compute type.
  Tensor frozen;
  Tensor gradient;  // Of `trained`, to be added to. fp32; only in a backward.
  // The gradient holds neither a sum nor zeros, and the callee writes all of it. That saves a pass over its matrices.
  bool blank = false;

  const Tensor& only() const { return trained.defined() ? trained : frozen; }  // For a unit of one group.

  void zero_if_blank(std::vector<Tensor> written) const;  // But for these dense views of the gradient.
  UnitTensors ready_to_add() const;                       // Zeroes a blank gradient. The result is not blank.
};

struct RouterTally;

// All of it outlives the objects that are given it.
struct ModelContext {
  const ModelSpec& spec;
  const ModelLayout& layout;
  const Memory& memory;
  DType compute;
  SweepLimits limits;
  int64_t kept_layers;  // The last this many keep their activations. The others are recomputed.
  int64_t kept_tiles;   // The first this many vocabulary tiles keep their logits, likewise.
  int64_t longest_row;  // Tokens.
  int compute_capability;
  const RouterTally* routers = nullptr;  // In training.

  Tensor activations(std::string_view name) const { return memory.buffer(name, scalar_type(compute)); }
};

// Every use of dropout has its own mask. A layer has one site for each of these, and then one for each adapter.
enum class Site : std::uint32_t { kEmbedding, kMixer, kMixerOut, kFeedForwardOut, kFirstAdapter };

// Sites come in runs of 64: every layer's first run, then every layer's second. So a layer may have millions.
constexpr std::uint32_t site_of(int64_t layer, Site site, int64_t index = 0) {
  constexpr int64_t kRun = 64;
  const int64_t within_layer = static_cast<int64_t>(site) + index;
  return static_cast<std::uint32_t>((within_layer / kRun * kMaxLayers + layer) * kRun + within_layer % kRun);
}

// A norm's weights, and their gradients where those are wanted.
struct NormLayer {
  ops::Norm weights;
  Tensor d_weight;
  Tensor d_bias;

  void backward(const Tensor& d_x, const Tensor& d_y, const Tensor& x) const {  // Adds to d_x.
    ops::norm_backward(d_x, d_weight, d_bias, d_y, x, weights);
  }
};

}  // namespace shardfit
