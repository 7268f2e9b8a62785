// GPT-2: learned positions, LayerNorm, an ungated MLP, and matrices stored [in, out].
#include <fmt/core.h>

#include "arch/family.h"

namespace shardfit {

void read_gpt2(const ConfigFile& config, ModelSpec& spec) {
  constexpr int64_t kMaxLearnedPositions = kMaxVocabulary;
  // transformers takes Llama's name for a size too, and lets it win.
  const auto key_of = [&config](const char* own, const char* alias) { return config.has(alias) ? alias : own; };
  const char* heads_key = key_of("n_head", "num_attention_heads");
  spec.hidden = config.integer(key_of("n_embd", "hidden_size"), 1, kMaxHidden);
  spec.layers = config.integer(key_of("n_layer", "num_hidden_layers"), 1, kMaxLayers);
  spec.heads = spec.kv_heads = config.integer(heads_key, 1, kMaxHeads);
  spec.head_dim = implied_head_dim(config, spec, heads_key);
  if (spec.attention_width() != spec.hidden) config.reject(heads_key, "must divide n_embd");
  spec.mlp = config.integer("n_inner", 1, kMaxMlp, 4 * spec.hidden);
  spec.max_positions = spec.position_limit =
      config.integer(key_of("n_positions", "max_position_embeddings"), 1, kMaxLearnedPositions, 1024);
  spec.gated_mlp = false;
  spec.transposed = true;
  spec.norm = NormKind::kLayer;
  spec.norm_epsilon = config.positive("layer_norm_epsilon", 1e-5);
  read_activation(config, spec, "activation_function", Activation::kGeluTanh);
  spec.embedding_dropout = config.probability("embd_pdrop", 0.1);
  spec.attention_dropout = config.probability("attn_pdrop", 0.1);
  spec.residual_dropout = config.probability("resid_pdrop", 0.1);
  if (!config.flag("scale_attn_weights", true)) spec.attention_scale = 1;
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (config.flag(key, false)) forbid_training(config, spec, fmt::format("{} is true. Use a model without it", key));
  }

  spec.base_prefix = "transformer.";
  spec.layer_prefix = "transformer.h.";
  set_vocabulary(config, spec, "wte", config.flag("tie_word_embeddings", true));
  spec.positions = {"transformer.wpe.weight", {spec.max_positions, spec.hidden}};
  set_final_norm(spec, "ln_f");
  add_linear(spec, "attn.c_attn", spec.qkv_width(), spec.hidden, Role::kQkv, /*bias=*/true);
  add_linear(spec, "attn.c_proj", spec.hidden, spec.hidden, Role::kAttentionOut, /*bias=*/true);
  add_linear(spec, "mlp.c_fc", spec.mlp, spec.hidden, Role::kMlpIn, /*bias=*/true);
  add_linear(spec, "mlp.c_proj", spec.hidden, spec.mlp, Role::kMlpOut, /*bias=*/true);
  add_norm(spec, "ln_1", Role::kAttentionNorm);
  add_norm(spec, "ln_2", Role::kMlpNorm);
}

}  // namespace shardfit
