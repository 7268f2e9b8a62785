// From weight files straight into a rank's masters.
#pragma once

#include "weights/weight_index.h"
#include "zero/weights.h"

namespace shardfit {

// Fills `into` with the elements `wanted` of one tensor. The rest is as below.
void read_stored(const std::string& name, const StoredTensor& stored, Range wanted, const Tensor& into,
                 const Tensor& raw, DType compute);

// Fills `into` with the group's elements `wanted`. Both tensors are on the host; `raw` is fp32 scratch, as long.
// Throws UserError for a weight that is not finite, or would not be in the `compute` type.
void load_elements(const Group& group, Range wanted, const WeightIndex& index, std::uint64_t seed, const Tensor& into,
                   const Tensor& raw, DType compute = DType::kFloat32);

// Reads only the slices that this rank owns, through the staging slots, and publishes every group.
// A tensor that the index lacks gets its initial values, which follow from `seed` and its name.
// Throws UserError for a weight that is not finite.
void load_weights(Weights& weights, const WeightIndex& index, std::uint64_t seed);

}  // namespace shardfit
