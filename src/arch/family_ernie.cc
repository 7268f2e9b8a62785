// ERNIE 4.5, dense: Llama, with neighbours paired in the rotation.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_ernie(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("use_bias", false);
  read_like_llama(config,
                  {.default_positions = 131072,
                   .default_kv_heads = 2,
                   .default_head_dim = config.is_null("head_dim") ? std::nullopt : std::optional<int64_t>(128),
                   .default_padding_id = 0,
                   .default_epsilon = 1e-5,
                   .tied_by_default = true,
                   .qkv_bias = bias,
                   .out_bias = bias,
                   .mlp_bias = bias,
                   .rotary = {.default_theta = 500'000}},
                  spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) {
    attention->rotary_pairs = true;
    attention->dropout = 0;  // transformers applies none.
  }
}

}  // namespace

std::vector<Family> ernie_families() { return {{"ernie4_5", read_ernie}}; }

}  // namespace shardfit
