// The first Qwen: Qwen-1_8B to Qwen-72B.
#include "hub/family.h"
#include "hub/rotary.h"

namespace shardfit {

void read_qwen(const ConfigFile& config, ModelSpec& spec) {
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  spec.heads = spec.kv_heads = config.integer("num_attention_heads", 1, kMaxHeads);
  spec.head_dim = config.integer("kv_channels", 1, kMaxHeadDim, 128);
  spec.mlp = config.integer("intermediate_size", 2, kMaxMlp) / 2;  // The key counts gate and up together.
  spec.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions, 8192);
  spec.norm_epsilon = config.positive("layer_norm_epsilon", 1e-6);
  spec.rotary_frequencies = plain_frequencies(config.positive("rotary_emb_base", 10000), spec.head_dim);

  add_vocabulary(config, spec, "transformer.wte", /*tied_by_default=*/false);
  spec.final_norm = {{"transformer.ln_f.weight", {spec.hidden}}};
  spec.layer_prefix = "transformer.h.";
  const bool bias = !config.flag("no_bias", true);
  add_linear(spec, "attn.c_attn", spec.qkv_width(), spec.hidden, Role::kQkv, /*bias=*/true);
  add_linear(spec, "attn.c_proj", spec.hidden, spec.attention_width(), Role::kAttentionOut, bias);
  add_linear(spec, "mlp.w2", spec.mlp, spec.hidden, Role::kMlpIn, bias);  // The gate.
  add_linear(spec, "mlp.w1", spec.mlp, spec.hidden, Role::kMlpIn, bias);
  add_linear(spec, "mlp.c_proj", spec.hidden, spec.mlp, Role::kMlpOut, bias);
  spec.layer_tensors.push_back({"ln_1.weight", {spec.hidden}, Role::kAttentionNorm});
  spec.layer_tensors.push_back({"ln_2.weight", {spec.hidden}, Role::kMlpNorm});
}

}  // namespace shardfit
