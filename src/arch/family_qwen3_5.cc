#include "arch/family_qwen3_5.h"

#include <fmt/core.h>

#include "arch/delta_net.h"
#include "arch/llama.h"
#include "base/text.h"

namespace shardfit {
namespace {

DeltaNetSpec read_delta_net(const ConfigFile& config, ModelSpec& spec) {
  const DeltaShape shape{.key_heads = config.integer("linear_num_key_heads", 1, kMaxHeads, 16),
                         .value_heads = config.integer("linear_num_value_heads", 1, kMaxHeads, 32),
                         .key_dim = config.integer("linear_key_head_dim", 1, kMaxHeadDim, 128),
                         .value_dim = config.integer("linear_value_head_dim", 1, kMaxHeadDim, 128)};
  if (shape.value_heads % shape.key_heads != 0) {
    config.reject("linear_num_value_heads", fmt::format("is {}, but must be a multiple of linear_num_key_heads, {}",
                                                        shape.value_heads, shape.key_heads));
  }
  const int64_t taps = config.integer("linear_conv_kernel_dim", 1, kMaxHeadDim, kConvolutionTaps);
  if (taps > kConvolutionTaps) {
    forbid_training(config, spec,
                    fmt::format("linear_conv_kernel_dim is {}, and shardfit lacks a convolution of more than {} "
                                "tokens. Use a model within that",
                                taps, kConvolutionTaps));
  }
  if (read_activation(config, spec, "hidden_act", Activation::kSilu) != Activation::kSilu) {
    forbid_training(config, spec,
                    "hidden_act is not silu, which is all that its convolution can have. Use a model with it");
  }
  return {"linear_attn", shape, taps};
}

// transformers passes over these two keys, and other engines heed them. So a model that sets them has no one meaning.
void check_gates(const ConfigFile& config, ModelSpec& spec) {
  if (!config.flag("attn_output_gate", true)) {
    forbid_training(config, spec,
                    "attn_output_gate is false, and transformers gates attention even so. Use a model with the gate");
  }
  if (const std::string gate = config.text("output_gate_type", "swish"); gate != "swish" && gate != "silu") {
    forbid_training(
        config, spec,
        fmt::format("output_gate_type is {}, and shardfit lacks a DeltaNet with that gate. Use a model with swish",
                    in_quotes(gate)));
  }
}

std::vector<bool> read_recurrent_layers(const ConfigFile& config, int64_t layers) {
  const std::string key = "layer_types";
  std::vector<bool> recurrent(layers);
  if (!config.has(key)) {
    const int64_t interval = config.integer("full_attention_interval", 1, kMaxLayers, 4);
    for (int64_t layer = 0; layer < layers; ++layer) recurrent[layer] = (layer + 1) % interval != 0;
    return recurrent;
  }
  const std::vector<std::string> types = config.texts(key);
  if (std::ssize(types) != layers) {
    config.reject(key,
                  fmt::format("lists {}, but num_hidden_layers is {}", counted(std::ssize(types), "layer"), layers));
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    recurrent[layer] = types[layer] == "linear_attention";
    if (recurrent[layer] || types[layer] == "full_attention") continue;
    config.reject(
        key, fmt::format("holds {}, which is neither linear_attention nor full_attention", in_quotes(types[layer])));
  }
  return recurrent;
}

void read_dense_qwen3_5(const ConfigFile& config, ModelSpec& spec) { read_qwen3_5(config, spec, 4); }

}  // namespace

// On text, the three positions of its multimodal rotary are equal, which makes that the plain one.
void read_qwen3_5(const ConfigFile& config, ModelSpec& spec, int64_t default_kv_heads) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(config,
                  {.default_positions = 32768,
                   .default_kv_heads = default_kv_heads,
                   .default_head_dim = 256,
                   .norm = NormKind::kRmsPlusOne,
                   .head_norms = true,
                   .qkv_bias = bias,
                   .out_bias = bias,
                   .rotary = {.default_share = 0.25}},
                  spec);
  check_gates(config, spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) attention->gated = true;
  const DeltaNetSpec delta_net = read_delta_net(config, spec);
  const std::vector<bool> recurrent = read_recurrent_layers(config, spec.layers);
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    if (!recurrent[layer]) continue;
    BlockSpec& block = spec.blocks[layer];
    block.mixer.kind = delta_net;
    block.listed_first.insert(block.listed_first.begin(),
                              {"linear_attn.dt_bias", "linear_attn.A_log", "linear_attn.conv1d.", "linear_attn.norm.",
                               "linear_attn.out_proj.", "linear_attn."});
  }
  spec.unused_prefixes.emplace_back("mtp.");  // For speculative decoding.
}

std::vector<Family> qwen3_5_families() { return {{"qwen3_5_text", read_dense_qwen3_5}}; }

}  // namespace shardfit
