// From weight files straight into a rank's masters.
#pragma once

#include "hub/weight_index.h"
#include "zero/weights.h"

namespace shardfit {

// Reads only the slices that this rank owns, through the staging slots, and publishes every group.
// A tensor that the index lacks gets its initial values, which follow from `seed` and its name.
// Throws UserError for a weight that is not finite.
void load_weights(Weights& weights, const WeightIndex& index, std::uint64_t seed);

}  // namespace shardfit
