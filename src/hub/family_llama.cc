// Llama, and the families that keep its keys and tensor names.
#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "hub/family.h"
#include "hub/rotary.h"

namespace shardfit {
namespace {

// What sets a relative apart. The defaults are those that transformers takes for an absent key.
struct Variant {
  int64_t default_positions = 0;
  std::optional<int64_t> default_kv_heads;  // Empty: one for each query head.
  std::optional<int64_t> default_head_dim;  // Empty: hidden / heads.
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
};

void read_sizes(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  spec.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  spec.mlp = config.integer("intermediate_size", 1, kMaxMlp);
  spec.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions, variant.default_positions);
  spec.norm_epsilon = config.positive("rms_norm_eps", 1e-6);
  spec.head_dim = config.has("head_dim") || variant.default_head_dim
                      ? config.integer("head_dim", 1, kMaxHeadDim, variant.default_head_dim)
                      : implied_head_dim(config, spec);

  const std::string key = "num_key_value_heads";
  spec.kv_heads = config.is_null(key)
                      ? spec.heads
                      : config.integer(key, 1, kMaxHeads, variant.default_kv_heads.value_or(spec.heads));
  if (spec.heads % spec.kv_heads != 0) {
    config.reject(key, fmt::format("is {}{}, but must divide num_attention_heads, which is {}", spec.kv_heads,
                                   config.has(key) ? "" : " by default", spec.heads));
  }
}

void add_tensors(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  add_vocabulary(config, spec, "model.embed_tokens", /*tied_by_default=*/false);
  spec.final_norm = {{"model.norm.weight", {spec.hidden}}};
  spec.layer_prefix = "model.layers.";
  const int64_t kv_width = spec.kv_heads * spec.head_dim;
  add_linear(spec, "self_attn.q_proj", spec.attention_width(), spec.hidden, Role::kQkv, variant.qkv_bias);
  add_linear(spec, "self_attn.k_proj", kv_width, spec.hidden, Role::kQkv, variant.qkv_bias);
  add_linear(spec, "self_attn.v_proj", kv_width, spec.hidden, Role::kQkv, variant.qkv_bias);
  add_linear(spec, "self_attn.o_proj", spec.hidden, spec.attention_width(), Role::kAttentionOut, variant.out_bias);
  add_linear(spec, "mlp.gate_proj", spec.mlp, spec.hidden, Role::kMlpIn, variant.mlp_bias);
  add_linear(spec, "mlp.up_proj", spec.mlp, spec.hidden, Role::kMlpIn, variant.mlp_bias);
  add_linear(spec, "mlp.down_proj", spec.hidden, spec.mlp, Role::kMlpOut, variant.mlp_bias);
  spec.layer_tensors.push_back({"input_layernorm.weight", {spec.hidden}, Role::kAttentionNorm});
  spec.layer_tensors.push_back({"post_attention_layernorm.weight", {spec.hidden}, Role::kMlpNorm});
}

void read_variant(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  read_sizes(config, variant, spec);
  add_tensors(config, variant, spec);

  // transformers hands this id to the embedding as padding_idx, where a negative one counts from the end.
  if (config.has("pad_token_id")) {
    const int64_t id = config.integer("pad_token_id", -spec.vocabulary, spec.vocabulary - 1);
    spec.padding_id = id < 0 ? id + spec.vocabulary : id;
  }

  Rotary rotary = read_rotary(config, spec.head_dim, spec.max_positions);
  spec.rotary_frequencies = std::move(rotary.frequencies);
  spec.rotary_multiplier = rotary.multiplier;
  if (!rotary.obstacle.empty()) forbid_training(config, spec, rotary.obstacle);

  if (const std::string activation = config.text("hidden_act", "silu"); activation != "silu" && activation != "swish") {
    forbid_training(config, spec, fmt::format("hidden_act is {}. Use a model with silu", in_quotes(activation)));
  }
  if (const double dropout = config.non_negative("attention_dropout", 0); dropout > 0) {
    forbid_training(config, spec, fmt::format("attention_dropout is {}. Set it to 0 to train without it", dropout));
  }
}

// Most Qwen2 configs give a window and leave it switched off.
bool has_sliding_layers(const ConfigFile& config, const ModelSpec& spec) {
  if (config.has("layer_types")) {
    return std::ranges::any_of(config.texts("layer_types"), [](const auto& type) { return type != "full_attention"; });
  }
  return config.flag("use_sliding_window", false) && !config.is_null("sliding_window") &&
         config.integer("max_window_layers", 0, kMaxLayers, 28) < spec.layers;
}

}  // namespace

void read_llama(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_variant(
      config,
      {.default_positions = 2048, .qkv_bias = bias, .out_bias = bias, .mlp_bias = config.flag("mlp_bias", false)},
      spec);
}

void read_mistral(const ConfigFile& config, ModelSpec& spec) {
  read_variant(config, {.default_positions = 131072, .default_kv_heads = 8}, spec);
}

void read_qwen2(const ConfigFile& config, ModelSpec& spec) {
  read_variant(config, {.default_positions = 32768, .default_kv_heads = 32, .qkv_bias = true}, spec);
  if (has_sliding_layers(config, spec)) {
    forbid_training(config, spec,
                    "some layers attend through a sliding window. To train them with full attention, set "
                    "use_sliding_window to false and remove layer_types");
  }
}

void read_qwen3(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_variant(
      config,
      {.default_positions = 32768, .default_kv_heads = 32, .default_head_dim = 128, .qkv_bias = bias, .out_bias = bias},
      spec);
  spec.layer_tensors.push_back({"self_attn.q_norm.weight", {spec.head_dim}});
  spec.layer_tensors.push_back({"self_attn.k_norm.weight", {spec.head_dim}});
}

}  // namespace shardfit
