// DeepSpeed's own memory estimate, for people who know its table and want to compare.
#pragma once

#include <string>
#include <vector>

#include "arch/model_spec.h"

namespace shardfit {

// Counts of parameters are doubles, multiplied in DeepSpeed's order, so that every figure rounds as it does there.
struct EstimateInputs {
  int stage = 3;
  int gpus_per_node = 1;
  int nodes = 1;
  double host_margin = 1.5;  // DeepSpeed's additional_buffer_factor.
  double parameters = 0;
  double largest = 0;  // The parameters of the largest module, its children left out.
  std::string largest_name{};
};

EstimateInputs estimate_inputs(const ModelSpec& model, int stage, int gpus_per_node, int nodes);

struct DeepSpeedNeed {
  bool offload_param = false;
  bool offload_optimizer = false;
  bool zero_init = false;
  Bytes host;
  Bytes gpu;
};

// These throw UserError unless the stage is 2 or 3 and the GPUs and nodes are from 1 to 100,000. Texts are whole lines.

std::vector<DeepSpeedNeed> deepspeed_needs(const EstimateInputs& inputs);

// What estimate_zero2_model_states_mem_needs_all_live, or its zero3 sibling, prints in DeepSpeed 0.20 on Python 3.11.
std::string deepspeed_estimate(const EstimateInputs& inputs);

// The sums behind that table's "per GPU" column, and what they leave out.
std::string explain_estimate(const EstimateInputs& inputs);

}  // namespace shardfit
