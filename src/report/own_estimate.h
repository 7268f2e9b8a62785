// What shardfit itself needs for a model, to set beside DeepSpeed's estimate.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "arch/model_spec.h"

namespace shardfit {

struct OwnNeed {
  std::string_view offloaded;  // In words.
  Bytes host;                  // Of one node.
  Bytes gpu;
};

// The least memory for each of DeepSpeed's kinds of offload, from the buffer list. Throws UserError.
std::vector<OwnNeed> own_needs(const ModelSpec& spec, int stage, int gpus_per_node, int nodes);

// As a table, in whole lines.
std::string own_estimate(const std::vector<OwnNeed>& needs, int stage);

}  // namespace shardfit
