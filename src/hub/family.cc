#include "hub/family.h"

#include <fmt/core.h>

namespace shardfit {
namespace {

Role bias_role(Role matrix) {
  switch (matrix) {
    case Role::kQkv:
      return Role::kQkvBias;
    case Role::kAttentionOut:
      return Role::kAttentionOutBias;
    case Role::kMlpIn:
      return Role::kMlpInBias;
    case Role::kMlpOut:
      return Role::kMlpOutBias;
    default:
      return Role::kOther;
  }
}

}  // namespace

void add_linear(ModelSpec& spec, const std::string& name, int64_t out, int64_t in, Role role, bool bias) {
  spec.layer_tensors.push_back({name + ".weight", {out, in}, role});
  if (bias) spec.layer_tensors.push_back({name + ".bias", {out}, bias_role(role)});
}

void add_vocabulary(const ConfigFile& config, ModelSpec& spec, const std::string& name, bool tied_by_default) {
  spec.vocabulary = config.integer("vocab_size", 1, kMaxVocabulary);
  spec.embedding = {name + ".weight", {spec.vocabulary, spec.hidden}};
  if (!config.flag("tie_word_embeddings", tied_by_default)) spec.head = {"lm_head.weight", spec.embedding.shape};
}

int64_t implied_head_dim(const ConfigFile& config, const ModelSpec& spec) {
  const int64_t head_dim = spec.hidden / spec.heads;
  if (head_dim < 1 || head_dim > kMaxHeadDim) {
    config.reject("num_attention_heads",
                  fmt::format("is {}, which with hidden_size {} makes heads of size {}; the limits are 1 and {}",
                              spec.heads, spec.hidden, head_dim, kMaxHeadDim));
  }
  return head_dim;
}

void forbid_training(const ConfigFile& config, ModelSpec& spec, std::string_view obstacle) {
  if (!spec.cannot_train.empty()) return;
  spec.cannot_train = config.about(fmt::format("this model can be planned, but not trained: {}.", obstacle));
}

}  // namespace shardfit
