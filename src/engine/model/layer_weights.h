// One branch's tensors by their handles: views into the groups of one part of a layer.
#pragma once

#include <array>
#include <map>

#include "model/linear.h"

namespace shardfit {

// On a stack of G matrices. All are undefined if it has none.
struct StackAdapter {
  Tensor a;  // [G, rank, in]
  Tensor b;  // [G, out, rank]
  Tensor d_a;
  Tensor d_b;
  double scale = 0;
};

struct Weight {
  Tensor value;     // In the shape that was described.
  Tensor gradient;  // fp32; undefined where it is not wanted.
  StackAdapter adapter;
};

struct BranchWeights {
  std::map<LinearId, Linear> linears;
  std::map<NormId, NormLayer> norms;
  std::map<WeightId, Weight> others;
};

// By Side. If the unit's gradient is blank, zeroes it; with `has_tokens`, but for those of matrices and stacks.
std::array<BranchWeights, 2> view_weights(const LayerLayout& layout, int64_t layer, double norm_epsilon, int part,
                                          const UnitTensors& unit, bool has_tokens);

}  // namespace shardfit
