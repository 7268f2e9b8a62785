// The first Qwen: Qwen-1_8B to Qwen-72B. Its dynamic NTK and log-n attention act only outside training.
#include "arch/family.h"
#include "arch/rotary.h"

namespace shardfit {

void read_qwen(const ConfigFile& config, ModelSpec& spec) {
  // The first release of Qwen-7B spells some keys as GPT-2 does.
  const auto either = [&](const char* key, const char* early) {
    return config.has(early) && !config.has(key) ? early : key;
  };
  spec.hidden = config.integer(either("hidden_size", "n_embd"), 1, kMaxHidden);
  spec.layers = config.integer(either("num_hidden_layers", "n_layer"), 1, kMaxLayers);
  spec.heads = spec.kv_heads = config.integer(either("num_attention_heads", "n_head"), 1, kMaxHeads);
  spec.head_dim = config.integer("kv_channels", 1, kMaxHeadDim, 128);
  spec.mlp = config.integer(either("intermediate_size", "ffn_hidden_size"), 2, kMaxMlp) / 2;  // It counts gate and up.
  spec.max_positions = config.integer(either("max_position_embeddings", "n_positions"), 1, kMaxPositions, 8192);
  spec.norm_epsilon = config.positive("layer_norm_epsilon", 1e-6);
  spec.embedding_dropout = config.probability(either("emb_dropout_prob", "embd_pdrop"), 0);
  spec.attention_dropout = config.probability(either("attn_dropout_prob", "attn_pdrop"), 0);
  if (!config.flag("scale_attn_weights", true)) spec.attention_scale = 1;
  if (config.flag("bf16", false)) spec.stored_dtype = DType::kBFloat16;
  if (config.flag("fp16", false)) spec.stored_dtype = DType::kFloat16;

  const double share = config.positive("rotary_pct", 1);
  if (share > 1) config.reject("rotary_pct", "must be at most 1");
  spec.rotary.frequencies =
      plain_frequencies(read_theta(config, "rotary_emb_base", 10000), rotated_width(config, spec, share));

  spec.base_prefix = "transformer.";
  spec.layer_prefix = "transformer.h.";
  set_vocabulary(config, spec, "wte", config.flag("tie_word_embeddings", false));
  set_final_norm(spec, "ln_f");
  const bool bias = !config.flag("no_bias", true);
  add_linear(spec, "attn.c_attn", spec.qkv_width(), spec.hidden, Role::kQkv, /*bias=*/true);
  add_linear(spec, "attn.c_proj", spec.hidden, spec.attention_width(), Role::kAttentionOut, bias);
  add_linear(spec, "mlp.w2", spec.mlp, spec.hidden, Role::kMlpIn, bias);  // The gate.
  add_linear(spec, "mlp.w1", spec.mlp, spec.hidden, Role::kMlpIn, bias);
  add_linear(spec, "mlp.c_proj", spec.hidden, spec.mlp, Role::kMlpOut, bias);
  add_norm(spec, "ln_1", Role::kAttentionNorm);
  add_norm(spec, "ln_2", Role::kMlpNorm);
}

}  // namespace shardfit
