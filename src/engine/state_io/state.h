// The optimizer's state between a rank's arrays, in whatever tiers, and a checkpoint's files. All of it passes through
// the staging slots, so it takes no memory beyond the plan.
#pragma once

#include "checkpoint/manifest.h"
#include "weights/weight_index.h"
#include "zero/optimizer.h"

namespace shardfit {

// Writes this rank's share of the moments, and of the masters unless the model's own files hold those exactly.
// Waits for no other rank. Throws RunError.
CheckedFile save_state(const Weights& weights, const Optimizer& optimizer, const Path& checkpoint);

// Reads what this rank owns now, whoever wrote it. `model` is where the checkpoint's model files hold the weights.
// A collective, which publishes every group.
void load_state(Weights& weights, const Optimizer& optimizer, const Path& checkpoint, const Manifest& manifest,
                const WeightIndex& model);

}  // namespace shardfit
