// The settings of a LoRA adapter, as PEFT keeps them in adapter_config.json.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "arch/model_spec.h"
#include "arch/tuning.h"

namespace shardfit {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
constexpr int64_t kMostLoraRank = 1 << 16;

// Pairs of a regular expression for the end of a module's name, and a value. The first that matches counts.
using ModulePatterns = std::vector<std::pair<std::string, double>>;

struct LoraConfig {
  std::string base_model;
  std::string revision = "main";  // Of the base.
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rank_stabilized = false;
  ModulePatterns rank_pattern;
  ModulePatterns alpha_pattern;
  std::vector<std::string> trained_whole;  // modules_to_save.
  bool keeps_tie = false;                  // ensure_weight_tying.
  bool for_vectors = false;                // Its task_type is FEATURE_EXTRACTION.
  bool for_scores = false;                 // Or SEQ_CLS.

  Adapter adapter(int64_t own_rank, double own_alpha) const;
};

// Throws UserError, also for a kind of adapter that is more than y += scale * B A x, such as DoRA.
LoraConfig read_lora_config(const Path& adapter_folder);

// The target modules are those that have an adapter in `tuning`.
void write_lora_config(const Path& adapter_folder, const LoraConfig& config, const ModelSpec& spec,
                       const Tuning& tuning);

// What a tensor of `spec`, or an adapter_tensor(), is called in an adapter's file. An embedding model's adapter is one
// for transformers' AutoModel, which is what sentence-transformers loads it into.
std::string name_in_adapter(const ModelSpec& spec, const std::string& tensor);

// A and B of the adapter on `matrix`, under their adapter_tensor() names.
std::vector<TensorSpec> adapter_pair(const TensorSpec& matrix, int64_t rank);

}  // namespace shardfit
