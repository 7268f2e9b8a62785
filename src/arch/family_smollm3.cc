// SmolLM3: Llama, with some layers that do not rotate.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_smollm3(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(config,
                  {.default_positions = 32768,
                   .default_kv_heads = 4,
                   .default_padding_id = 128004,
                   .tied_by_default = true,
                   .qkv_bias = bias,
                   .out_bias = bias,
                   .mlp_bias = config.flag("mlp_bias", false),
                   .rotary = {.default_theta = 2e6}},
                  spec);
  const std::vector<int64_t> listed = config.integers("no_rope_layers", 0, 1);  // 0 means no rotation.
  if (!listed.empty() && std::ssize(listed) < spec.layers) config.reject("no_rope_layers", "lists too few layers");
  const int64_t period = config.integer("no_rope_layer_interval", 1, kMaxPositions, 4);
  const auto is_unrotated = [&](int64_t layer) {
    return listed.empty() ? (layer + 1) % period == 0 : listed[layer] == 0;
  };
  const std::vector<AttentionSpec*> attentions = branches_of<AttentionSpec>(spec);
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    if (is_unrotated(layer)) attentions[layer]->rotated = 0;
  }
  read_windows(config, spec, config.flag("use_sliding_window", false) ? window_size(config, 0) : 0, is_unrotated);
}

}  // namespace

std::vector<Family> smollm3_families() { return {{"smollm3", read_smollm3}}; }

}  // namespace shardfit
