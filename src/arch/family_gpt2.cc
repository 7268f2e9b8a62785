// GPT-2: learned positions, LayerNorm, an ungated MLP, and matrices stored [in, out].
#include <fmt/core.h>

#include "arch/family.h"

namespace shardfit {
namespace {

void read_gpt2(const ConfigFile& config, ModelSpec& spec) {
  constexpr int64_t kMaxLearnedPositions = kMaxVocabulary;
  // transformers takes Llama's name for a size too, and lets it win.
  const auto key_of = [&config](const char* own, const char* alias) { return config.has(alias) ? alias : own; };
  const char* heads_key = key_of("n_head", "num_attention_heads");
  spec.hidden = config.integer(key_of("n_embd", "hidden_size"), 1, kMaxHidden);
  spec.layers = config.integer(key_of("n_layer", "num_hidden_layers"), 1, kMaxLayers);
  const int64_t heads = config.integer(heads_key, 1, kMaxHeads);
  const int64_t head_dim = implied_head_dim(config, spec.hidden, heads, heads_key);
  if (heads * head_dim != spec.hidden) config.reject(heads_key, "must divide n_embd");
  spec.max_positions = spec.position_limit =
      config.integer(key_of("n_positions", "max_position_embeddings"), 1, kMaxLearnedPositions, 1024);
  spec.norm = NormKind::kLayer;
  spec.norm_epsilon = config.positive("layer_norm_epsilon", 1e-5);
  spec.embedding_dropout = config.probability("embd_pdrop", 0.1);
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = heads,
                                .head_dim = head_dim,
                                .qkv = {"attn.c_attn"},
                                .out = "attn.c_proj",
                                .qkv_bias = true,
                                .out_bias = true,
                                .scale = config.flag("scale_attn_weights", true) ? 0.0 : 1.0,
                                .dropout = config.probability("attn_pdrop", 0.1)};
  const MlpSpec mlp{.width = config.integer("n_inner", 1, kMaxMlp, 4 * spec.hidden),
                    .in = {"mlp.c_fc"},
                    .out = "mlp.c_proj",
                    .bias = true,
                    .gated = false,
                    .activation = read_activation(config, spec, "activation_function", Activation::kGeluTanh)};
  const double dropout = config.probability("resid_pdrop", 0.1);
  repeat_block(spec, {.norm = "ln_1", .kind = attention, .dropout = dropout},
               {.norm = "ln_2", .kind = mlp, .dropout = dropout});
  for (BlockSpec& block : spec.blocks) block.transposed = true;
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    if (config.flag(key, false)) forbid_training(config, spec, fmt::format("{} is true. Use a model without it", key));
  }

  spec.base_prefix = "transformer.";
  spec.layer_prefix = "transformer.h.";
  set_vocabulary(config, spec, "wte", config.flag("tie_word_embeddings", true));
  spec.positions = {"transformer.wpe.weight", {spec.max_positions, spec.hidden}};
  set_final_norm(spec, "ln_f");
}

}  // namespace

std::vector<Family> gpt2_families() { return {{"gpt2", read_gpt2}}; }

}  // namespace shardfit
