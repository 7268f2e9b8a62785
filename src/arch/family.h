// A family reads the config.json of one model_type.
//
// The build lists every file family_NAME.cc here, each of which defines `std::vector<Family> NAME_families()`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "arch/attention.h"
#include "arch/config_file.h"
#include "arch/mlp.h"
#include "arch/model_spec.h"

namespace shardfit {

// Far above any published model, and low enough that no count of bytes overflows.
constexpr int64_t kMaxHidden = int64_t{1} << 17;
constexpr int64_t kMaxHeads = 4096;
constexpr int64_t kMaxHeadDim = 4096;
constexpr int64_t kMaxMlp = int64_t{1} << 21;
constexpr int64_t kMaxVocabulary = int64_t{1} << 23;
constexpr int64_t kMaxPositions = int64_t{1} << 40;
constexpr int64_t kMaxParameters = 10'000'000'000'000;

struct Family {
  std::string_view model_type;
  void (*read)(const ConfigFile&, ModelSpec&);  // Fills in a spec that has only its model_type.
  const char* side_file = nullptr;              // One beside config.json that it may read.
};

const std::vector<Family>& all_families();  // By model_type.
std::vector<std::string> family_side_files();

// Gives each of spec.layers a block of these branches, with the spec's width and kind of norm.
void repeat_block(ModelSpec& spec, const BranchSpec& mixer, const BranchSpec& feed_forward);

// The mixers and feed-forwards of one kind, in the order of their layers.
template <class Kind, class Model>
auto branches_of(Model& spec) {
  std::vector<decltype(spec.blocks[0].mixer.kind.template as<Kind>())> found;
  for (auto& block : spec.blocks) {
    for (auto* branch : {&block.mixer, &block.feed_forward}) {
      if (auto* kind = branch->kind.template as<Kind>()) found.push_back(kind);
    }
  }
  return found;
}

// These take module names, and put spec.base_prefix in front.
void set_final_norm(ModelSpec& spec, const std::string& name);
void set_vocabulary(const ConfigFile& config, ModelSpec& spec, const std::string& name, bool tied);  // And the head.

// hidden / heads, for a config that gives no head size. `heads_key` is for the message.
int64_t implied_head_dim(const ConfigFile& config, int64_t hidden, int64_t heads,
                         const std::string& heads_key = "num_attention_heads");

// They must divide the heads.
int64_t read_kv_heads(const ConfigFile& config, int64_t heads, const std::string& key, int64_t fallback);

Activation read_activation(const ConfigFile& config, ModelSpec& spec, const std::string& key, Activation fallback);

// Sets cannot_train, unless it is set. `obstacle` gives the cause and then the remedy, with no final full stop.
void forbid_training(const ConfigFile& config, ModelSpec& spec, std::string_view obstacle);

}  // namespace shardfit
