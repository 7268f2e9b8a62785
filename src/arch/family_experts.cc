// The families whose feed-forward is a mixture of experts.
#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "arch/experts.h"
#include "arch/family_qwen3_5.h"
#include "arch/llama.h"
#include "base/text.h"

namespace shardfit {
namespace {

struct ExpertKeys {
  const char* count;  // transformers also takes, and at times writes, num_local_experts or num_experts for it.
  int64_t default_count;
  int64_t default_picks;
  const char* width;
  int64_t default_width;
};

ExpertsSpec read_expert_sizes(const ConfigFile& config, const ExpertKeys& keys, ModelSpec& spec) {
  std::string key = keys.count;
  for (const char* other : {"num_local_experts", "num_experts"}) {
    if (!config.has(key) && config.has(other)) key = other;
  }
  const int64_t count = config.integer(key, 1, kMaxExperts / spec.layers, keys.default_count);
  for (const char* other : {"num_local_experts", "num_experts"}) {
    if (config.integer(other, 1, kMaxExperts, count) != count) config.reject(other, "disagrees with " + key);
  }
  const int64_t picks = config.integer("num_experts_per_tok", 1, kMaxExperts, keys.default_picks);
  if (picks > count) config.reject("num_experts_per_tok", fmt::format("is {}, but {} is only {}", picks, key, count));
  if (read_activation(config, spec, "hidden_act", Activation::kSilu) != Activation::kSilu) {
    forbid_training(config, spec,
                    "hidden_act is not silu, which is all that its experts can have. Use a model with it");
  }
  const bool asks = config.flag("output_router_logits", false);
  return {.count = count,
          .width = config.integer(keys.width, 1, kMaxMlp, keys.default_width),
          .rule = {.picks = picks},
          .own_router_loss = asks ? config.non_negative("router_aux_loss_coef", 0.001) : 0};
}

// In place of the dense feed-forward of those layers.
void give_experts(ModelSpec& spec, ExpertsSpec experts, const std::function<bool(int64_t)>& is_sparse = {}) {
  for (experts.layer = 0; experts.layer < spec.layers; ++experts.layer) {
    if (!is_sparse || is_sparse(experts.layer)) spec.blocks[experts.layer].feed_forward.kind = experts;
  }
}

ConfigFile with_default(const ConfigFile& config, const std::string& key, const Json& value) {
  return config.has(key) ? config : config.with(key, value);
}

// As transformers does in some families.
void list_experts_before_router(ModelSpec& spec) {
  for (BlockSpec& block : spec.blocks) {
    block.listed_first.insert(std::ranges::find(block.listed_first, "mlp."), "mlp.experts.");
  }
}

void give_qwen_experts(const ConfigFile& config, ExpertsSpec experts, ModelSpec& spec) {
  experts.rule.normalize = config.flag("norm_topk_prob", false);
  const int64_t step = config.integer("decoder_sparse_step", 1, kMaxLayers, 1);
  const std::vector<int64_t> dense = config.integers("mlp_only_layers", 0, kMaxLayers);
  give_experts(spec, std::move(experts),
               [&](int64_t layer) { return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0; });
}

void share_gated_expert(const ConfigFile& config, int64_t default_width, ExpertsSpec& experts) {
  experts.shared = "shared_expert";
  experts.shared_width = config.integer("shared_expert_intermediate_size", 1, kMaxMlp, default_width);
  experts.shared_gate = "shared_expert_gate";
}

void read_qwen2_moe(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(with_default(config, "intermediate_size", 5632),
                  {.default_positions = 32768, .default_kv_heads = 16, .qkv_bias = config.flag("qkv_bias", true)},
                  spec);
  if (config.flag("use_sliding_window", false)) {
    const int64_t end = config.integer("max_window_layers", 0, kMaxLayers, 28);
    read_windows(config, spec, window_size(config, kDefaultWindow),
                 [end](int64_t layer) { return layer % 2 == 0 && layer < end; });
  }
  ExpertsSpec experts = read_expert_sizes(config, {"num_experts", 60, 4, "moe_intermediate_size", 1408}, spec);
  share_gated_expert(config, 5632, experts);
  give_qwen_experts(config, std::move(experts), spec);
}

void read_qwen3_moe(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", false);
  read_like_llama(
      with_default(config, "intermediate_size", 6144),
      {.default_positions = 32768, .default_kv_heads = 4, .head_norms = true, .qkv_bias = bias, .out_bias = bias},
      spec);
  if (config.flag("use_sliding_window", false)) {
    for (AttentionSpec* attention : branches_of<AttentionSpec>(spec))
      attention->window = window_size(config, kDefaultWindow);
  }
  give_qwen_experts(config, read_expert_sizes(config, {"num_experts", 128, 8, "moe_intermediate_size", 768}, spec),
                    spec);
  list_experts_before_router(spec);
}

void read_qwen3_5_moe(const ConfigFile& config, ModelSpec& spec) {
  read_qwen3_5(config.with("intermediate_size", 1), spec, /*default_kv_heads=*/2);  // No layer stays dense.
  ExpertsSpec experts = read_expert_sizes(config, {"num_experts", 256, 8, "moe_intermediate_size", 512}, spec);
  experts.fused = true;
  experts.peft_knows_split_names = false;
  share_gated_expert(config, 512, experts);
  give_experts(spec, experts);
}

void read_mixtral(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(
      config,
      {.default_positions = 131072, .default_kv_heads = 8, .default_epsilon = 1e-5, .rotary = {.default_theta = 1e6}},
      spec);
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) {
    attention->window = config.has("sliding_window") ? window_size(config, kDefaultWindow) : 0;
  }
  if (config.non_negative("router_jitter_noise", 0) > 0) {
    forbid_training(config, spec, "shardfit lacks the router's jitter. Set router_jitter_noise to 0 in config.json");
  }
  ExpertsSpec experts = read_expert_sizes(config, {"num_local_experts", 8, 2, "intermediate_size", 14336}, spec);
  experts.module = kOldExpertsModule;
  experts.split_names = {"w1", "w3", "w2"};
  give_experts(spec, experts);
  for (BlockSpec& block : spec.blocks) {
    block.listed_first.insert(std::ranges::find(block.listed_first, "mlp."), kOldExpertsModule);
  }
}

void read_clusters(const ConfigFile& config, int64_t experts, RouterRule& rule) {
  rule.clusters = config.integer("n_group", 1, kMaxExpertClusters, 1);
  rule.open_clusters = config.integer("topk_group", 1, rule.clusters, 1);
  const int64_t size = experts / rule.clusters;
  if (experts % rule.clusters != 0 || (rule.clusters > 1 && size < 2)) {
    config.reject("n_group", fmt::format("is {}, but must cut the {} into equal groups of two or more", rule.clusters,
                                         counted(experts, "expert")));
  }
  if (rule.picks > size * rule.open_clusters) {
    config.reject("topk_group", fmt::format("leaves {} to pick from, but num_experts_per_tok is {}",
                                            counted(size * rule.open_clusters, "expert"), rule.picks));
  }
}

void read_glm4_moe(const ConfigFile& config, ModelSpec& spec) {
  read_like_llama(with_default(config, "intermediate_size", 10944),
                  {.default_positions = 131072,
                   .default_kv_heads = 8,
                   .default_epsilon = 1e-5,
                   .head_norms = config.flag("use_qk_norm", false),
                   .qkv_bias = config.flag("attention_bias", false),
                   .rotary = {.default_share = 0.5}},
                  spec);
  ExpertsSpec experts = read_expert_sizes(config, {"n_routed_experts", 128, 8, "moe_intermediate_size", 1408}, spec);
  experts.rule.sigmoid = true;
  experts.rule.normalize = config.flag("norm_topk_prob", true);
  experts.rule.scale = config.positive("routed_scaling_factor", 1);
  read_clusters(config, experts.count, experts.rule);
  experts.own_router_loss = 0;
  experts.preference = "e_score_correction_bias";
  experts.shared = "shared_experts";
  experts.shared_width = experts.width * config.integer("n_shared_experts", 1, kMaxMlp / experts.width, 1);
  const int64_t dense = config.integer("first_k_dense_replace", 0, kMaxLayers, 1);
  give_experts(spec, experts, [dense](int64_t layer) { return layer >= dense; });
  list_experts_before_router(spec);

  // The layers for speculative decoding follow the last.
  const int64_t more =
      config.integer(config.has("num_mtp_layers") ? "num_mtp_layers" : "num_nextn_predict_layers", 0, kMaxLayers, 1);
  for (int64_t i = 0; i < more; ++i) spec.unused_prefixes.push_back(spec.prefix_of_layer(spec.layers + i));
}

void read_gpt_oss(const ConfigFile& config, ModelSpec& spec) {
  const bool bias = config.flag("attention_bias", true);
  const Json yarn = {
      {"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}};
  read_like_llama(config.has("rope_parameters") ? config : with_default(config, "rope_scaling", yarn),
                  {.default_positions = 131072,
                   .default_kv_heads = 8,
                   .default_head_dim = 64,
                   .default_epsilon = 1e-5,
                   .qkv_bias = bias,
                   .out_bias = bias,
                   .rotary = {.default_theta = 150000}},
                  spec);
  read_windows(config, spec, window_size(config, 128), [](int64_t layer) { return layer % 2 == 0; });
  for (AttentionSpec* attention : branches_of<AttentionSpec>(spec)) attention->sinks = "self_attn.sinks";
  ExpertsSpec experts = read_expert_sizes(config, {"num_local_experts", 128, 4, "intermediate_size", 2880}, spec);
  experts.gate = {.sharpness = config.positive("swiglu_alpha", 1.702),
                  .limit = config.positive("swiglu_limit", 7),
                  .up_offset = 1,
                  .interleaved = true};
  experts.router = "router";
  experts.fused = experts.transposed = experts.bias = true;
  experts.peft_knows_split_names = false;
  give_experts(spec, experts);
}

}  // namespace

std::vector<Family> experts_families() {
  return {{"qwen2_moe", read_qwen2_moe}, {"qwen3_moe", read_qwen3_moe}, {"qwen3_5_moe_text", read_qwen3_5_moe},
          {"mixtral", read_mixtral},     {"glm4_moe", read_glm4_moe},   {"gpt_oss", read_gpt_oss}};
}

}  // namespace shardfit
