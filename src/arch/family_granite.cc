// Granite 3, dense: Llama, with a multiplier on the embedding, the scores, each branch and the logits.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_granite(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(
      config,
      {.default_positions = 2048, .qkv_bias = bias, .out_bias = bias, .mlp_bias = config.flag("mlp_bias", false)},
      spec);
  spec.embedding_scale = config.positive("embedding_multiplier", 1);
  spec.logit_scale = 1 / config.positive("logits_scaling", 1);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) {
    attention->scale = config.positive("attention_multiplier", 1);
  }
  for (BlockSpec& block : spec.blocks) {
    block.mixer.scale = block.feed_forward.scale = config.positive("residual_multiplier", 1);
  }
}

}  // namespace

std::vector<Family> granite_families() { return {{"granite", read_granite}}; }

}  // namespace shardfit
