// Llama, and the families that differ from it in defaults, biases and windows.
#include "arch/llama.h"

namespace shardfit {
namespace {

void read_llama(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(
      config,
      {.default_positions = 2048, .qkv_bias = bias, .out_bias = bias, .mlp_bias = config.flag("mlp_bias", false)},
      spec);
}

void read_mistral(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(config, {.default_positions = 131072, .default_kv_heads = 8}, spec);
  read_windows(config, spec, window_size(config, kDefaultWindow), [](int64_t) { return true; });
}

void read_qwen2(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(config, {.default_positions = 32768, .default_kv_heads = 32, .qkv_bias = true}, spec);
  read_qwen_windows(config, spec);
}

void read_qwen3(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(config,
                  {.default_positions = 32768,
                   .default_kv_heads = 32,
                   .default_head_dim = 128,
                   .head_norms = true,
                   .qkv_bias = bias,
                   .out_bias = bias},
                  spec);
  read_qwen_windows(config, spec);
}

}  // namespace

std::vector<Family> llama_families() {
  return {{"llama", read_llama}, {"mistral", read_mistral}, {"qwen2", read_qwen2}, {"qwen3", read_qwen3}};
}

}  // namespace shardfit
