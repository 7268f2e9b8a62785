// GLM-4 in transformers' own form: half of each head is rotated, in pairs. Type glm4 also norms each branch's output.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_glm(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(config,
                  {.default_positions = 131072,
                   .default_kv_heads = 2,
                   .default_head_dim = 128,
                   .default_padding_id = 151329,
                   .default_epsilon = 1.5625e-7,
                   .qkv_bias = config.flag("attention_bias", true),
                   .rotary = {.default_share = 0.5}},
                  spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) attention->rotary_pairs = true;
  for (MlpSpec* mlp : branches_of<MlpSpec>(spec)) mlp->in = {"mlp.gate_up_proj"};
}

void read_glm4(const ConfigFile& config, ModelSpec& spec) {
  read_glm(config, spec);
  for (BlockSpec& block : spec.blocks) {
    block.mixer.post_norm = "post_self_attn_layernorm";
    block.feed_forward.post_norm = "post_mlp_layernorm";
  }
}

}  // namespace

std::vector<Family> glm_families() { return {{"glm", read_glm}, {"glm4", read_glm4}}; }

}  // namespace shardfit
