// Adds adapters to a model's weights, a few rows at a time.
#pragma once

#include <vector>

#include "checkpoint/model_writer.h"
#include "tuning/saved_adapter.h"

namespace shardfit {

// Gives `writer` every tensor of `model`, with the adapters applied in order. The sums are in fp32, and are rounded
// once. Each thread holds one tensor's adapters and a few MiB. Throws UserError for a sum that is not finite.
void merge_adapters(const PreparedJob& model, const std::vector<SavedAdapter>& adapters, const ModelWriter& writer,
                    int threads);

}  // namespace shardfit
