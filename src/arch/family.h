// A family reads the config.json of one model_type. To add one, write its function in a family_*.cc file and list it in
// model_spec.cc.
#pragma once

#include <string>
#include <string_view>

#include "arch/config_file.h"
#include "arch/model_spec.h"

namespace shardfit {

// Far above any published model, and low enough that no count of bytes overflows.
constexpr int64_t kMaxHidden = int64_t{1} << 17;
constexpr int64_t kMaxLayers = 1024;
constexpr int64_t kMaxHeads = 4096;
constexpr int64_t kMaxHeadDim = 4096;
constexpr int64_t kMaxMlp = int64_t{1} << 21;
constexpr int64_t kMaxVocabulary = int64_t{1} << 23;
constexpr int64_t kMaxPositions = int64_t{1} << 40;
constexpr int64_t kMaxParameters = 10'000'000'000'000;

// The one file beside config.json that a family may need.
constexpr const char* kChatGlmCodeFile = "modeling_chatglm.py";

// Each fills in a spec that has only its model_type. Layer tensors may come in any order of roles.
void read_llama(const ConfigFile& config, ModelSpec& spec);
void read_mistral(const ConfigFile& config, ModelSpec& spec);
void read_qwen2(const ConfigFile& config, ModelSpec& spec);
void read_qwen3(const ConfigFile& config, ModelSpec& spec);
void read_phi3(const ConfigFile& config, ModelSpec& spec);
void read_glm(const ConfigFile& config, ModelSpec& spec);
void read_glm4(const ConfigFile& config, ModelSpec& spec);
void read_gemma2(const ConfigFile& config, ModelSpec& spec);
void read_gemma3(const ConfigFile& config, ModelSpec& spec);
void read_qwen(const ConfigFile& config, ModelSpec& spec);
void read_chatglm(const ConfigFile& config, ModelSpec& spec);
void read_gpt2(const ConfigFile& config, ModelSpec& spec);

// These take module names. Outside the layers, they put spec.base_prefix in front.

// Adds a matrix to the layer, stored as spec.transposed says, and its bias if asked. `role` is that of the matrix.
void add_linear(ModelSpec& spec, const std::string& name, int64_t out, int64_t in, Role role, bool bias);

// Adds a norm of the kind spec.norm to the layer.
void add_norm(ModelSpec& spec, const std::string& name, Role role);

void set_final_norm(ModelSpec& spec, const std::string& name);

// Sets the embedding, and the head unless it is `tied`.
void set_vocabulary(const ConfigFile& config, ModelSpec& spec, const std::string& name, bool tied);

// hidden / heads, for a config that gives no head size. `heads_key` is for the message.
int64_t implied_head_dim(const ConfigFile& config, const ModelSpec& spec,
                         const std::string& heads_key = "num_attention_heads");

// Sets kv_heads, which must divide the heads.
void read_kv_heads(const ConfigFile& config, ModelSpec& spec, const std::string& key, int64_t fallback);

void read_activation(const ConfigFile& config, ModelSpec& spec, const std::string& key, Activation fallback);

// Sets cannot_train, unless it is set. `obstacle` gives the cause and then the remedy, with no final full stop.
void forbid_training(const ConfigFile& config, ModelSpec& spec, std::string_view obstacle);

}  // namespace shardfit
