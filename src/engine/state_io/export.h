// From the ranks' shards to a folder that transformers loads.
#pragma once

#include "launch/engine.h"
#include "zero/weights.h"

namespace shardfit {

// All ranks call this. Rank 0 streams the weights, in the compute type, through the staging slots into `folder`, and
// adds the configuration and the tokenizer. A model that is already there is replaced only once the new one is on disk.
void export_model(Weights& trained, Weights& frozen, const PreparedJob& prepared, const Path& folder);

}  // namespace shardfit
