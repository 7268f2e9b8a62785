// The first ChatGLM-6B: LayerNorm, an ungated MLP, and a bias on every matrix but the head.
#include "base/error.h"
#include "hub/family.h"
#include "hub/rotary.h"

namespace shardfit {

void read_chatglm(const ConfigFile& config, ModelSpec& spec) {
  if (config.has("ffn_hidden_size")) {  // Later generations have the same model_type, and other shapes.
    throw UserError(config.about(
        "this is ChatGLM2, ChatGLM3 or GLM-4 (it has ffn_hidden_size). Of that family, only the first ChatGLM-6B is "
        "known. Choose another model."));
  }
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_layers", 1, kMaxLayers);
  spec.heads = spec.kv_heads = config.integer("num_attention_heads", 1, kMaxHeads);
  spec.head_dim = implied_head_dim(config, spec);
  spec.mlp = config.integer("inner_hidden_size", 1, kMaxMlp);
  spec.gated_mlp = false;
  spec.max_positions = config.integer("max_sequence_length", 1, kMaxPositions, 2048);
  spec.norm_epsilon = config.positive("layernorm_epsilon", 1e-5);

  // Each half of a head is rotated on its own, by one of a token's two positions.
  spec.rotary_frequencies = plain_frequencies(10000, spec.head_dim / 2);
  const std::vector<float> half = spec.rotary_frequencies;
  spec.rotary_frequencies.insert(spec.rotary_frequencies.end(), half.begin(), half.end());

  add_vocabulary(config, spec, "transformer.word_embeddings", /*tied_by_default=*/true);
  spec.final_norm = {{"transformer.final_layernorm.weight", {spec.hidden}},
                     {"transformer.final_layernorm.bias", {spec.hidden}}};
  spec.layer_prefix = "transformer.layers.";
  add_linear(spec, "attention.query_key_value", spec.qkv_width(), spec.hidden, Role::kQkv, /*bias=*/true);
  add_linear(spec, "attention.dense", spec.hidden, spec.attention_width(), Role::kAttentionOut, /*bias=*/true);
  add_linear(spec, "mlp.dense_h_to_4h", spec.mlp, spec.hidden, Role::kMlpIn, /*bias=*/true);
  add_linear(spec, "mlp.dense_4h_to_h", spec.hidden, spec.mlp, Role::kMlpOut, /*bias=*/true);
  spec.layer_tensors.push_back({"input_layernorm.weight", {spec.hidden}, Role::kAttentionNorm});
  spec.layer_tensors.push_back({"input_layernorm.bias", {spec.hidden}});
  spec.layer_tensors.push_back({"post_attention_layernorm.weight", {spec.hidden}, Role::kMlpNorm});
  spec.layer_tensors.push_back({"post_attention_layernorm.bias", {spec.hidden}});
}

}  // namespace shardfit
