#include "arch/missing_parts.h"

#include <algorithm>

#include "arch/wrapper.h"

namespace shardfit {
namespace {

struct PartSigns {
  const char* part;
  const char* keys;  // Any of these, set.
};

constexpr PartSigns kPartSigns[] = {
    {"its vision tower", "vision_config mm_vision_tower vision_tower visual"},
    {"its audio encoder", "audio_config num_mel_bins"},
    {"an encoder with cross-attention", "num_decoder_layers decoder_layers cross_attention_layers"},
    {"multi-head latent attention", "kv_lora_rank"},
    {"its sparse attention", "index_topk"},
    {"state-space (Mamba) layers", "mamba_d_state ssm_state_size state_size mamba_num_heads"},
    {"its linear attention", "linear_num_value_heads linear_attn_config linear_attn_alpha_factor"},
    {"convolution layers", "conv_L_cache"},
    {"chunked attention", "attention_chunk_size"},
    {"per-layer embeddings", "hidden_size_per_layer_input"},
    {"keys and values shared between layers", "num_kv_shared_layers"},
    {"attention and MLP in parallel", "use_parallel_residual parallel_attn"},
    {"ALiBi positions", "alibi"},
    {"its kind of mixture of experts", "num_experts num_local_experts n_routed_experts moe_num_experts"},
};

void add_missing_parts(const ConfigFile& config, std::vector<std::string>& parts) {
  for (const std::string& key : config.keys()) {
    if (!config.is_set(key)) continue;
    for (const auto& [part, keys] : kPartSigns) {
      const bool shows = (" " + std::string(keys) + " ").find(" " + key + " ") != std::string::npos;
      if (shows && std::ranges::count(parts, part) == 0) parts.emplace_back(part);
    }
  }
  for (const char* key : {kTextSection, "llm_config", "language_config", "thinker_config"}) {
    if (const std::optional<ConfigFile> inner = config.section(key)) add_missing_parts(*inner, parts);
  }
}

}  // namespace

std::vector<std::string> missing_parts(const ConfigFile& config) {
  std::vector<std::string> parts;
  add_missing_parts(config, parts);
  return parts;
}

}  // namespace shardfit
