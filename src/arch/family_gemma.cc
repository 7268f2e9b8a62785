// Gemma: norms of gain 1 + weight. Gemma 2 and 3 have them on both sides of each branch, and windows in most layers.
#include <cmath>
#include <nlohmann/json.hpp>

#include "arch/llama.h"

namespace shardfit {
namespace {

// 0 for none.
double read_cap(const ConfigFile& config, const std::string& key, double fallback) {
  return config.is_null(key) ? 0 : config.positive(key, fallback);
}

void read_any_gemma(const ConfigFile& config, LlamaVariant variant, ModelSpec& spec) {
  variant.default_head_dim = 256;
  variant.default_padding_id = 0;
  variant.tied_by_default = true;
  variant.default_activation = Activation::kGeluTanh;
  variant.norm = NormKind::kRmsPlusOne;
  variant.qkv_bias = variant.out_bias = config.flag("attention_bias", false);
  read_like_llama(config, variant, spec);
  spec.embedding_scale = std::sqrt(static_cast<double>(spec.hidden));
  if (config.flag("use_bidirectional_attention", false)) {
    forbid_training(config, spec, "use_bidirectional_attention is true. Use a causal model");
  }
}

// Its first releases say gelu, and mean the tanh form.
void read_gemma1(const ConfigFile& config, ModelSpec& spec) {
  const bool says_gelu = config.text("hidden_act", "") == "gelu";
  read_any_gemma(says_gelu ? config.with("hidden_act", nullptr) : config,
                 {.default_positions = 8192, .default_kv_heads = 16}, spec);
}

// Every `period`-th layer has full attention.
void read_gemma(const ConfigFile& config, LlamaVariant variant, int64_t period, ModelSpec& spec) {
  variant.default_kv_heads = 4;
  variant.activation_key = "hidden_activation";
  read_any_gemma(config, variant, spec);
  for (BlockSpec& block : spec.blocks) {
    block.mixer.post_norm = "post_attention_layernorm";
    block.feed_forward.norm = "pre_feedforward_layernorm";
    block.feed_forward.post_norm = "post_feedforward_layernorm";
  }
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) {
    attention->scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  }
  read_windows(config, spec, window_size(config, kDefaultWindow),
               [period](int64_t layer) { return (layer + 1) % period != 0; });
}

void read_gemma2(const ConfigFile& config, ModelSpec& spec) {
  read_gemma(config, {.default_positions = 8192}, /*period=*/2, spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) {
    attention->score_cap = read_cap(config, "attn_logit_softcapping", 50);
  }
  spec.logit_cap = read_cap(config, "final_logit_softcapping", 30);
}

// transformers never applies its attn_logit_softcapping.
void read_gemma3(const ConfigFile& config, ModelSpec& spec) {
  read_gemma(
      config,
      {.default_positions = 131072, .head_norms = true, .rotary = {.default_theta = 1e6, .default_window_theta = 1e4}},
      config.integer("sliding_window_pattern", 1, kMaxPositions, 6), spec);
  spec.logit_cap = read_cap(config, "final_logit_softcapping", 0);
}

}  // namespace

std::vector<Family> gemma_families() {
  return {{"gemma", read_gemma1}, {"gemma2", read_gemma2}, {"gemma3_text", read_gemma3}};
}

}  // namespace shardfit
