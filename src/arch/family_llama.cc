// Llama, and the families that keep its keys and most of its tensor names.
#include <fmt/core.h>

#include <cmath>
#include <functional>

#include "arch/family.h"
#include "arch/rotary.h"
#include "base/text.h"

namespace shardfit {
namespace {

constexpr int64_t kDefaultWindow = 4096;

// What sets a relative apart. The defaults are those that transformers takes for an absent key.
struct Variant {
  int64_t default_positions = 0;
  std::optional<int64_t> default_kv_heads;  // Empty: one for each query head.
  std::optional<int64_t> default_head_dim;  // Empty: hidden / heads.
  std::optional<int64_t> default_padding_id;
  double default_epsilon = 1e-6;
  bool tied_by_default = false;
  Activation default_activation = Activation::kSilu;
  const char* activation_key = "hidden_act";
  const char* mlp_norm = "post_attention_layernorm";
  bool fused_qkv = false;
  bool fused_mlp = false;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  RotaryRules rotary;
};

void read_sizes(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  spec.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  spec.mlp = config.integer("intermediate_size", 1, kMaxMlp);
  spec.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions, variant.default_positions);
  spec.norm_epsilon = config.positive("rms_norm_eps", variant.default_epsilon);
  spec.head_dim = config.has("head_dim") || variant.default_head_dim
                      ? config.integer("head_dim", 1, kMaxHeadDim, variant.default_head_dim)
                      : implied_head_dim(config, spec);
  read_kv_heads(config, spec, "num_key_value_heads", variant.default_kv_heads.value_or(spec.heads));
}

void add_tensors(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  spec.base_prefix = "model.";
  spec.layer_prefix = "model.layers.";
  set_vocabulary(config, spec, "embed_tokens", config.flag("tie_word_embeddings", variant.tied_by_default));
  set_final_norm(spec, "norm");
  if (variant.fused_qkv) {
    add_linear(spec, "self_attn.qkv_proj", spec.qkv_width(), spec.hidden, Role::kQkv, variant.qkv_bias);
  } else {
    const int64_t kv_width = spec.kv_heads * spec.head_dim;
    add_linear(spec, "self_attn.q_proj", spec.attention_width(), spec.hidden, Role::kQkv, variant.qkv_bias);
    add_linear(spec, "self_attn.k_proj", kv_width, spec.hidden, Role::kQkv, variant.qkv_bias);
    add_linear(spec, "self_attn.v_proj", kv_width, spec.hidden, Role::kQkv, variant.qkv_bias);
  }
  add_linear(spec, "self_attn.o_proj", spec.hidden, spec.attention_width(), Role::kAttentionOut, variant.out_bias);
  if (variant.fused_mlp) {
    add_linear(spec, "mlp.gate_up_proj", spec.mlp_in_width(), spec.hidden, Role::kMlpIn, variant.mlp_bias);
  } else {
    add_linear(spec, "mlp.gate_proj", spec.mlp, spec.hidden, Role::kMlpIn, variant.mlp_bias);
    add_linear(spec, "mlp.up_proj", spec.mlp, spec.hidden, Role::kMlpIn, variant.mlp_bias);
  }
  add_linear(spec, "mlp.down_proj", spec.hidden, spec.mlp, Role::kMlpOut, variant.mlp_bias);
  add_norm(spec, "input_layernorm", Role::kAttentionNorm);
  add_norm(spec, variant.mlp_norm, Role::kMlpNorm);
}

// transformers hands this id to the embedding as padding_idx, where a negative one counts from the end.
void read_padding_id(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  const std::string key = "pad_token_id";
  if (config.has(key)) {
    const int64_t id = config.integer(key, -spec.vocabulary, spec.vocabulary - 1);
    spec.padding_id = id < 0 ? id + spec.vocabulary : id;
  } else if (!config.is_null(key) && variant.default_padding_id < spec.vocabulary) {
    spec.padding_id = variant.default_padding_id;
  }
}

void read_variant(const ConfigFile& config, const Variant& variant, ModelSpec& spec) {
  read_sizes(config, variant, spec);
  add_tensors(config, variant, spec);
  read_padding_id(config, variant, spec);
  read_rotary(config, variant.rotary, spec);
  read_activation(config, spec, variant.activation_key, variant.default_activation);
  spec.attention_dropout = config.probability("attention_dropout", 0);
}

void add_head_norms(ModelSpec& spec) {
  add_norm(spec, "self_attn.q_norm", Role::kQueryNorm);
  add_norm(spec, "self_attn.k_norm", Role::kKeyNorm);
}

// 0 for none.
int64_t window_size(const ConfigFile& config, int64_t fallback) {
  return config.is_null("sliding_window") ? 0 : config.integer("sliding_window", 1, kMaxPositions, fallback);
}

// Gives `window` to the layers that layer_types names or, without that list, to those that `slides` picks.
void read_windows(const ConfigFile& config, ModelSpec& spec, int64_t window,
                  const std::function<bool(int64_t)>& slides) {
  const std::string key = "layer_types";
  const std::vector<std::string> types = config.texts(key);
  if (config.has(key) && std::ssize(types) != spec.layers) {
    config.reject(
        key, fmt::format("lists {}, but num_hidden_layers is {}", counted(std::ssize(types), "layer"), spec.layers));
  }
  for (const std::string& type : types) {
    if (type != "full_attention" && type != "sliding_attention") {
      config.reject(key,
                    fmt::format("holds {}, which is neither full_attention nor sliding_attention", in_quotes(type)));
    }
    if (type == "sliding_attention" && window == 0) {
      config.reject(key, "holds sliding_attention, but the sliding window is switched off");
    }
  }
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    if (window == 0 || !(types.empty() ? slides(layer) : types[layer] == "sliding_attention")) continue;
    spec.windows.resize(spec.layers);
    spec.windows[layer] = window;
  }
}

// Most Qwen configs give a window and leave it switched off.
void read_qwen_windows(const ConfigFile& config, ModelSpec& spec) {
  const bool used = config.flag("use_sliding_window", false);
  const int64_t first = used ? config.integer("max_window_layers", 0, kMaxLayers, 28) : 0;
  read_windows(config, spec, used ? window_size(config, kDefaultWindow) : 0,
               [first](int64_t layer) { return layer >= first; });
}

// 0 for none.
double cap(const ConfigFile& config, const std::string& key, double fallback) {
  return config.is_null(key) ? 0 : config.positive(key, fallback);
}

// Every `period`-th layer has full attention.
void read_gemma(const ConfigFile& config, ModelSpec& spec, int64_t default_positions, const RotaryRules& rotary,
                int64_t period) {
  const bool bias = config.flag("attention_bias", false);
  spec.norm = NormKind::kRmsPlusOne;
  read_variant(config,
               {.default_positions = default_positions,
                .default_kv_heads = 4,
                .default_head_dim = 256,
                .default_padding_id = 0,
                .tied_by_default = true,
                .default_activation = Activation::kGeluTanh,
                .activation_key = "hidden_activation",
                .mlp_norm = "pre_feedforward_layernorm",
                .qkv_bias = bias,
                .out_bias = bias,
                .rotary = rotary},
               spec);
  add_norm(spec, "post_attention_layernorm", Role::kAttentionPostNorm);
  add_norm(spec, "post_feedforward_layernorm", Role::kMlpPostNorm);
  read_windows(config, spec, window_size(config, kDefaultWindow),
               [period](int64_t layer) { return (layer + 1) % period != 0; });
  spec.embedding_scale = std::sqrt(static_cast<double>(spec.hidden));
  spec.attention_scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  if (config.flag("use_bidirectional_attention", false)) {
    forbid_training(config, spec, "use_bidirectional_attention is true. Use a causal model");
  }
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
  read_windows(config, spec, window_size(config, kDefaultWindow), [](int64_t) { return true; });
}

void read_qwen2(const ConfigFile& config, ModelSpec& spec) {
  read_variant(config, {.default_positions = 32768, .default_kv_heads = 32, .qkv_bias = true}, spec);
  read_qwen_windows(config, spec);
}

void read_qwen3(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_variant(
      config,
      {.default_positions = 32768, .default_kv_heads = 32, .default_head_dim = 128, .qkv_bias = bias, .out_bias = bias},
      spec);
  add_head_norms(spec);
  read_qwen_windows(config, spec);
}

void read_phi3(const ConfigFile& config, ModelSpec& spec) {
  read_variant(config,
               {.default_positions = 4096,
                .default_padding_id = 32000,
                .default_epsilon = 1e-5,
                .fused_qkv = true,
                .fused_mlp = true,
                .rotary = {.default_share = 1, .default_original_positions = 4096, .yarn_means_longrope = true}},
               spec);
  if (const int64_t window = window_size(config, 0)) spec.windows.assign(spec.layers, window);
  spec.residual_dropout = config.probability("resid_pdrop", 0);  // transformers never applies embd_pdrop.
}

void read_glm(const ConfigFile& config, ModelSpec& spec) {
  read_variant(config,
               {.default_positions = 131072,
                .default_kv_heads = 2,
                .default_head_dim = 128,
                .default_padding_id = 151329,
                .default_epsilon = 1.5625e-7,
                .fused_mlp = true,
                .qkv_bias = config.flag("attention_bias", true),
                .rotary = {.default_share = 0.5}},
               spec);
  spec.rotary_pairs = true;
}

void read_glm4(const ConfigFile& config, ModelSpec& spec) {
  read_glm(config, spec);
  add_norm(spec, "post_self_attn_layernorm", Role::kAttentionPostNorm);
  add_norm(spec, "post_mlp_layernorm", Role::kMlpPostNorm);
}

void read_gemma2(const ConfigFile& config, ModelSpec& spec) {
  read_gemma(config, spec, 8192, {}, /*period=*/2);
  spec.score_cap = cap(config, "attn_logit_softcapping", 50);
  spec.logit_cap = cap(config, "final_logit_softcapping", 30);
}

void read_gemma3(const ConfigFile& config, ModelSpec& spec) {
  read_gemma(config, spec, 131072, {.default_theta = 1e6, .default_window_theta = 1e4},
             config.integer("sliding_window_pattern", 1, kMaxPositions, 6));
  add_head_norms(spec);
  spec.logit_cap = cap(config, "final_logit_softcapping", 0);  // transformers never applies attn_logit_softcapping.
}

}  // namespace shardfit
