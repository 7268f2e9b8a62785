#include "arch/llama.h"

#include <fmt/core.h>

#include "base/text.h"

namespace shardfit {
namespace {

AttentionSpec read_attention(const ConfigFile& config, const LlamaVariant& variant, ModelSpec& spec) {
  const int64_t heads = config.integer("num_attention_heads", 1, kMaxHeads);
  const int64_t head_dim = config.has("head_dim") || variant.default_head_dim
                               ? config.integer("head_dim", 1, kMaxHeadDim, variant.default_head_dim)
                               : implied_head_dim(config, spec.hidden, heads);
  return {.heads = heads,
          .kv_heads = read_kv_heads(config, heads, "num_key_value_heads", variant.default_kv_heads.value_or(heads)),
          .head_dim = head_dim,
          .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
          .out = "self_attn.o_proj",
          .qkv_bias = variant.qkv_bias,
          .out_bias = variant.out_bias,
          .query_norm = variant.head_norms ? "self_attn.q_norm" : "",
          .key_norm = variant.head_norms ? "self_attn.k_norm" : "",
          .rotated = read_rotary(config, variant.rotary, head_dim, spec),
          .dropout = config.probability("attention_dropout", 0)};
}

// transformers hands this id to the embedding as padding_idx, where a negative one counts from the end.
void read_padding_id(const ConfigFile& config, const LlamaVariant& variant, ModelSpec& spec) {
  const std::string key = "pad_token_id";
  if (config.has(key)) {
    const int64_t id = config.integer(key, -spec.vocabulary, spec.vocabulary - 1);
    spec.padding_id = id < 0 ? id + spec.vocabulary : id;
  } else if (!config.is_null(key) && variant.default_padding_id < spec.vocabulary) {
    spec.padding_id = variant.default_padding_id;
  }
}

}  // namespace

void read_like_llama(const ConfigFile& config, const LlamaVariant& variant, ModelSpec& spec) {
  spec.hidden = config.integer("hidden_size", 1, kMaxHidden);
  spec.layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  spec.max_positions = config.integer("max_position_embeddings", 1, kMaxPositions, variant.default_positions);
  spec.norm = variant.norm;
  spec.norm_epsilon = config.positive("rms_norm_eps", variant.default_epsilon);
  const AttentionSpec attention = read_attention(config, variant, spec);
  const MlpSpec mlp{.width = config.integer(variant.mlp_key, 1, kMaxMlp),
                    .in = {"mlp.gate_proj", "mlp.up_proj"},
                    .out = "mlp.down_proj",
                    .bias = variant.mlp_bias,
                    .activation = read_activation(config, spec, variant.activation_key, variant.default_activation)};
  repeat_block(spec, {"input_layernorm", attention}, {"post_attention_layernorm", mlp});
  for (BlockSpec& block : spec.blocks) {
    block.listed_first = {"self_attn.", "mlp.", "input_layernorm.", "post_attention_layernorm."};
  }

  spec.base_prefix = "model.";
  spec.layer_prefix = "model.layers.";
  set_vocabulary(config, spec, "embed_tokens", config.flag("tie_word_embeddings", variant.tied_by_default));
  set_final_norm(spec, "norm");
  read_padding_id(config, variant, spec);
}

int64_t window_size(const ConfigFile& config, int64_t fallback) {
  return config.is_null("sliding_window") ? 0 : config.integer("sliding_window", 1, kMaxPositions, fallback);
}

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
    auto* attention = spec.blocks[layer].mixer.kind.as<AttentionSpec>();
    if (attention != nullptr && (types.empty() ? slides(layer) : types[layer] == "sliding_attention")) {
      attention->window = window;
    }
  }
}

void read_qwen_windows(const ConfigFile& config, ModelSpec& spec) {
  const bool used = config.flag("use_sliding_window", false);
  const int64_t first = used ? config.integer("max_window_layers", 0, kMaxLayers, 28) : 0;
  read_windows(config, spec, used ? window_size(config, kDefaultWindow) : 0,
               [first](int64_t layer) { return layer >= first; });
}

}  // namespace shardfit
