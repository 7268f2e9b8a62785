// The settings of a LoRA adapter, as PEFT keeps them in adapter_config.json.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "config/job.h"

namespace shardfit {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// Pairs of a regular expression for the end of a module's name, and a value. The first that matches counts.
using ModulePatterns = std::vector<std::pair<std::string, double>>;

struct LoraConfig {
  std::string base_model;
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;
  ModulePatterns rank_pattern;
  ModulePatterns alpha_pattern;
  std::vector<std::string> trained_whole;  // modules_to_save.
};

// Throws UserError, also for a kind of adapter that is more than y += scale * B A x, such as DoRA.
LoraConfig read_lora_config(const Path& adapter_folder);

}  // namespace shardfit
