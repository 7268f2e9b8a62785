// A family reads the config.json of one model_type. To add one, write its function in a family_*.cc file and list it in
// model_spec.cc.
#pragma once

#include <string>
#include <string_view>

#include "hub/config_file.h"
#include "hub/model_spec.h"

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

// Each fills in a spec that has only its model_type. Layer tensors may come in any order of roles.
void read_llama(const ConfigFile& config, ModelSpec& spec);
void read_mistral(const ConfigFile& config, ModelSpec& spec);
void read_qwen2(const ConfigFile& config, ModelSpec& spec);
void read_qwen3(const ConfigFile& config, ModelSpec& spec);
void read_qwen(const ConfigFile& config, ModelSpec& spec);
void read_chatglm(const ConfigFile& config, ModelSpec& spec);

// Adds `name`.weight [out, in] to the layer, and `name`.bias [out] if asked. `role` is that of the matrix.
void add_linear(ModelSpec& spec, const std::string& name, int64_t out, int64_t in, Role role, bool bias);

// Sets the embedding, `name`.weight, and the head unless the config ties the two.
void add_vocabulary(const ConfigFile& config, ModelSpec& spec, const std::string& name, bool tied_by_default);

// hidden / heads, for a config that gives no head size.
int64_t implied_head_dim(const ConfigFile& config, const ModelSpec& spec);

// Sets cannot_train, unless it is set. `obstacle` gives the cause and then the remedy, with no final full stop.
void forbid_training(const ConfigFile& config, ModelSpec& spec, std::string_view obstacle);

}  // namespace shardfit
