// DeepSpeed's own memory estimate, for people who know its table and want to compare.
#pragma once

#include <string>

#include "hub/model_spec.h"

namespace shardfit {

// Both return whole lines. They throw UserError unless `stage` is 2 or 3 and the counts are from 1 to 100,000.

// What estimate_zero2_model_states_mem_needs_all_live, or its zero3 sibling, prints in DeepSpeed 0.20 on Python 3.11.
std::string deepspeed_estimate(const ModelSpec& model, int stage, int gpus_per_node, int nodes);

// The sums behind that table's "per GPU" column, and what they leave out.
std::string explain_estimate(const ModelSpec& model, int stage, int gpus_per_node, int nodes);

}  // namespace shardfit
