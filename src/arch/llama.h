// Reads a config.json that has Llama's keys. Most families start from this, and then change what sets them apart.
#pragma once

#include <functional>

#include "arch/family.h"
#include "arch/rotary.h"

namespace shardfit {

constexpr int64_t kDefaultWindow = 4096;

// The defaults are those that transformers takes for an absent key.
struct LlamaVariant {
  int64_t default_positions = 0;
  std::optional<int64_t> default_kv_heads;  // Empty: one for each query head.
  std::optional<int64_t> default_head_dim;  // Empty: hidden / heads.
  std::optional<int64_t> default_padding_id;
  double default_epsilon = 1e-6;
  bool tied_by_default = false;
  Activation default_activation = Activation::kSilu;
  const char* activation_key = "hidden_act";
  const char* mlp_key = "intermediate_size";
  NormKind norm = NormKind::kRms;
  bool head_norms = false;  // q_norm and k_norm.
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  RotaryRules rotary;
};

// Gives every layer an AttentionSpec and an MlpSpec.
void read_like_llama(const ConfigFile& config, const LlamaVariant& variant, ModelSpec& spec);

// The config's sliding_window; 0 for none.
int64_t window_size(const ConfigFile& config, int64_t fallback);

// Gives `window` to the layers that layer_types names or, without that list, to those that `slides` picks.
void read_windows(const ConfigFile& config, ModelSpec& spec, int64_t window,
                  const std::function<bool(int64_t)>& slides);

// Most Qwen configs give a window and leave it switched off.
void read_qwen_windows(const ConfigFile& config, ModelSpec& spec);

}  // namespace shardfit
