// The first Qwen: Qwen-1_8B to Qwen-72B. Its dynamic NTK and log-n attention act only outside training.
#include "arch/family.h"
#include "arch/rotary.h"

namespace shardfit {
namespace {

void read_qwen(const ConfigFile& config, ModelSpec& spec) {
  // The first release of Qwen-7B spells some keys as GPT-2 does.
  const auto either = [&](const char* key, const char* early) {
    return config.has(early) && !config.has(key) ? early : key;
  };
  spec.hidden = config.integer(either("hidden_size", "n_embd"), 1, kMaxHidden);
  spec.layers = config.integer(either("num_hidden_layers", "n_layer"), 1, kMaxLayers);
  const int64_t heads = config.integer(either("num_attention_heads", "n_head"), 1, kMaxHeads);
  const int64_t head_dim = config.integer("kv_channels", 1, kMaxHeadDim, 128);
  spec.max_positions = config.integer(either("max_position_embeddings", "n_positions"), 1, kMaxPositions, 8192);
  spec.norm_epsilon = config.positive("layer_norm_epsilon", 1e-6);
  spec.embedding_dropout = config.probability(either("emb_dropout_prob", "embd_pdrop"), 0);
  if (config.flag("bf16", false)) spec.stored_dtype = DType::kBFloat16;
  if (config.flag("fp16", false)) spec.stored_dtype = DType::kFloat16;

  const double share = config.positive("rotary_pct", 1);
  if (share > 1) config.reject("rotary_pct", "must be at most 1");
  const int64_t rotated = rotated_width(config, spec, head_dim, share);
  spec.rotary.frequencies = plain_frequencies(read_theta(config, "rotary_emb_base", 10000), rotated);

  spec.base_prefix = "transformer.";
  spec.layer_prefix = "transformer.h.";
  set_vocabulary(config, spec, "wte", config.flag("tie_word_embeddings", false));
  set_final_norm(spec, "ln_f");
  const bool bias = !config.flag("no_bias", true);
  const AttentionSpec attention{.heads = heads,
                                .kv_heads = heads,
                                .head_dim = head_dim,
                                .qkv = {"attn.c_attn"},
                                .out = "attn.c_proj",
                                .qkv_bias = true,
                                .out_bias = bias,
                                .rotated = rotated,
                                .scale = config.flag("scale_attn_weights", true) ? 0.0 : 1.0,
                                .dropout = config.probability(either("attn_dropout_prob", "attn_pdrop"), 0)};
  // The size counts gate and up, and w2 is the gate.
  const MlpSpec mlp{.width = config.integer(either("intermediate_size", "ffn_hidden_size"), 2, kMaxMlp) / 2,
                    .in = {"mlp.w2", "mlp.w1"},
                    .out = "mlp.c_proj",
                    .bias = bias};
  repeat_block(spec, {"ln_1", attention}, {"ln_2", mlp});
}

}  // namespace

std::vector<Family> qwen_families() { return {{"qwen", read_qwen}}; }

}  // namespace shardfit
