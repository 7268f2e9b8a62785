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

}  // namespace

std::vector<Family> olmo_families() { return {{"olmo2", read_olmo2}}; }

}  // namespace shardfit
