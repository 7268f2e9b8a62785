// OLMo 2 and 3: each branch is normed after it and not before, and the norms of q and k span all heads.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_olmo(const ConfigFile& config, const RotaryRules& rotary, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(config,
                  {.default_positions = 2048,
                   .default_padding_id = 1,
                   .default_epsilon = 1e-5,
                   .head_norms = true,
                   .qkv_bias = bias,
                   .out_bias = bias,
                   .rotary = rotary},
                  spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) attention->norms_span_heads = true;
  for (BlockSpec& block : spec.blocks) {
    block.mixer.norm = block.feed_forward.norm = "";
    block.mixer.post_norm = "post_attention_layernorm";
    block.feed_forward.post_norm = "post_feedforward_layernorm";
  }
}

void read_olmo2(const ConfigFile& config, ModelSpec& spec) { read_olmo(config, {}, spec); }

// Three layers of four have a window, and a rotary that is not scaled.
void read_olmo3(const ConfigFile& config, ModelSpec& spec) {
  constexpr double kTheta = 500'000;
  read_olmo(config, {.default_theta = kTheta, .default_window_theta = kTheta}, spec);
  read_windows(config, spec, window_size(config, kDefaultWindow), [](int64_t layer) { return (layer + 1) % 4 != 0; });
  if (!config.has("rope_parameters") && config.positive("rope_theta", kTheta) != kTheta) {
    forbid_training(config, spec,
                    "transformers 4 gives rope_theta to the layers with a window, and 5 does not. Give rope_parameters "
                    "in config.json for full_attention and for sliding_attention");
  }
}

}  // namespace

std::vector<Family> olmo_families() { return {{"olmo2", read_olmo2}, {"olmo3", read_olmo3}}; }

}  // namespace shardfit
