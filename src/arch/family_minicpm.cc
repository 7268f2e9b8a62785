// MiniCPM 1, 2 and 4, as their own code computes: Llama, with scales on the embedding, each branch and the logits.
#include <cmath>

#include "arch/llama.h"

namespace shardfit {
namespace {

void read_minicpm(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(config, {.default_positions = 2048, .tied_by_default = true, .qkv_bias = bias, .out_bias = bias},
                  spec);
  spec.embedding_scale = config.positive("scale_emb", 1);
  spec.logit_scale = config.positive("dim_model_base", 1) / static_cast<double>(spec.hidden);
  const double depth_scale = config.positive("scale_depth", 1) / std::sqrt(static_cast<double>(spec.layers));
  for (BlockSpec& block : spec.blocks) block.mixer.scale = block.feed_forward.scale = depth_scale;

  // Its code chooses longrope's factors once, for max_position_embeddings.
  if (spec.long_rotary && spec.max_positions > spec.long_rotary_above) {
    spec.rotary = *spec.long_rotary;
    spec.long_rotary.reset();
  }
  if (config.section("sparse_config")) {
    forbid_training(config, spec,
                    "sparse_config asks for InfLLM's sparse attention. Remove it to train with dense attention");
  }
  if (config.is_set("num_experts")) forbid_training(config, spec, "it is a mixture of experts. Use a dense MiniCPM");
}

}  // namespace

std::vector<Family> minicpm_families() { return {{"minicpm", read_minicpm}}; }

}  // namespace shardfit
