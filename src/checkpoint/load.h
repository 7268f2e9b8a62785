// From safetensors files straight into a rank's masters.
#pragma once

#include "hub/weight_index.h"
#include "zero/weights.h"

namespace shardfit {

// Reads only the slices that this rank owns, through the staging slots, and publishes every group.
// Throws UserError for a weight that is not finite.
void load_weights(const RankContext& context, const WeightIndex& index, Weights& weights);

}  // namespace shardfit
