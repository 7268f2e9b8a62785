// Ministral 8B, which is Mistral with layer_types, and Ministral 3, whose queries grow with their position.
#include <nlohmann/json.hpp>

#include "arch/llama.h"

namespace shardfit {
namespace {

void read_ministral(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(config, {.default_positions = 131072, .default_kv_heads = 8}, spec);
  read_windows(config, spec, window_size(config, kDefaultWindow), [](int64_t) { return true; });
}

void read_ministral3(const ConfigFile& given, ModelSpec& spec) {
  constexpr const char* kUsualRotary = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
      "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})";
  const char* key = given.section("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const ConfigFile config = given.section(key) ? given : given.with(key, Json::parse(kUsualRotary));
  read_like_llama(config,
                  {.default_positions = 262144,
                   .default_kv_heads = 8,
                   .default_head_dim = 128,
                   .default_padding_id = 11,
                   .default_epsilon = 1e-5},
                  spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) attention->window = window_size(config, 0);
  const std::optional<ConfigFile> rotary = config.section(key);
  if (const double gain = rotary ? rotary->non_negative("llama_4_scaling_beta", 0) : 0; rotary && gain > 0) {
    spec.query_growth = QueryGrowth{gain, rotary->integer("original_max_position_embeddings", 1, kMaxPositions)};
    if (spec.long_rotary) forbid_training(config, spec, "it has both longrope and llama_4_scaling_beta. Remove one");
  }
}

}  // namespace

std::vector<Family> ministral_families() { return {{"ministral", read_ministral}, {"ministral3", read_ministral3}}; }

}  // namespace shardfit
