// Phi-3 and Phi-4: Llama with fused matrices.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_phi3(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(config,
                  {.default_positions = 4096,
                   .default_padding_id = 32000,
                   .default_epsilon = 1e-5,
                   .rotary = {.default_share = 1, .default_original_positions = 4096, .yarn_means_longrope = true}},
                  spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) {
    attention->qkv = {"self_attn.qkv_proj"};
    attention->window = window_size(config, 0);
  }
  for (MlpSpec* mlp : branches_of<MlpSpec>(spec)) mlp->in = {"mlp.gate_up_proj"};
  for (BlockSpec& block : spec.blocks) {
    // transformers never applies embd_pdrop.
    block.mixer.dropout = block.feed_forward.dropout = config.probability("resid_pdrop", 0);
    block.listed_first.insert(block.listed_first.begin(), "self_attn.o_proj.");
  }
}

}  // namespace

std::vector<Family> phi3_families() { return {{"phi3", read_phi3}}; }

}  // namespace shardfit
