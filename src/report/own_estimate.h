// What shardfit itself needs for a model, to set beside DeepSpeed's estimate.
#pragma once

#include <string>

#include "hub/model_spec.h"

namespace shardfit {

// The least GPU and host memory for each of DeepSpeed's kinds of offload, from the buffer list. Whole lines.
std::string own_estimate(const ModelSpec& spec, int stage, int gpus_per_node, int nodes);

}  // namespace shardfit
