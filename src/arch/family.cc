#include "arch/family.h"

#include <fmt/core.h>

#include "base/text.h"

namespace shardfit {
namespace {

Role bias_role(Role weight) {
  switch (weight) {
    case Role::kQkv:
      return Role::kQkvBias;
    case Role::kAttentionOut:
      return Role::kAttentionOutBias;
    case Role::kMlpIn:
      return Role::kMlpInBias;
    case Role::kMlpOut:
      return Role::kMlpOutBias;
    case Role::kAttentionNorm:
      return Role::kAttentionNormBias;
    case Role::kMlpNorm:
      return Role::kMlpNormBias;
    default:
      return Role::kOther;
  }
}

}  // namespace

void add_linear(ModelSpec& spec, const std::string& name, int64_t out, int64_t in, Role role, bool bias) {
  spec.layer_tensors.push_back({name + ".weight", spec.transposed ? std::vector{in, out} : std::vector{out, in}, role});
  if (bias) spec.layer_tensors.push_back({name + ".bias", {out}, bias_role(role)});
}

void add_norm(ModelSpec& spec, const std::string& name, Role role) {
  const int64_t width = role == Role::kQueryNorm || role == Role::kKeyNorm ? spec.head_dim : spec.hidden;
  spec.layer_tensors.push_back({name + ".weight", {width}, role});
  if (spec.norm == NormKind::kLayer) spec.layer_tensors.push_back({name + ".bias", {width}, bias_role(role)});
}

void set_final_norm(ModelSpec& spec, const std::string& name) {
  spec.final_norm = {{spec.base_prefix + name + ".weight", {spec.hidden}}};
  if (spec.norm == NormKind::kLayer) spec.final_norm.push_back({spec.base_prefix + name + ".bias", {spec.hidden}});
}

void set_vocabulary(const ConfigFile& config, ModelSpec& spec, const std::string& name, bool tied) {
  spec.vocabulary = spec.stored_vocabulary = config.integer(spec.vocabulary_key, 1, kMaxVocabulary);
  spec.embedding = {spec.base_prefix + name + ".weight", {spec.vocabulary, spec.hidden}};
  if (!tied) spec.head = {spec.head_module + ".weight", spec.embedding.shape};
}

int64_t implied_head_dim(const ConfigFile& config, const ModelSpec& spec, const std::string& heads_key) {
  const int64_t head_dim = spec.hidden / spec.heads;
  if (head_dim < 1 || head_dim > kMaxHeadDim) {
    config.reject(heads_key,
                  fmt::format("is {}, which with a hidden size of {} makes heads of size {}; the limits are 1 and {}",
                              spec.heads, spec.hidden, head_dim, kMaxHeadDim));
  }
  return head_dim;
}

void read_kv_heads(const ConfigFile& config, ModelSpec& spec, const std::string& key, int64_t fallback) {
  spec.kv_heads = config.is_null(key) ? spec.heads : config.integer(key, 1, kMaxHeads, fallback);
  if (spec.heads % spec.kv_heads != 0) {
    config.reject(key, fmt::format("is {}{}, but must divide num_attention_heads, which is {}", spec.kv_heads,
                                   config.has(key) ? "" : " by default", spec.heads));
  }
}

void read_activation(const ConfigFile& config, ModelSpec& spec, const std::string& key, Activation fallback) {
  const std::string name = config.text(key, "");
  spec.activation = fallback;
  if (name == "silu" || name == "swish") {
    spec.activation = Activation::kSilu;
  } else if (name == "gelu_pytorch_tanh" || name == "gelu_new" || name == "gelu_fast") {
    spec.activation = Activation::kGeluTanh;
  } else if (!name.empty()) {
    forbid_training(
        config, spec,
        fmt::format("{} is {}. Use a model with silu, gelu_pytorch_tanh or gelu_new", key, in_quotes(name)));
  }
}

void forbid_training(const ConfigFile& config, ModelSpec& spec, std::string_view obstacle) {
  if (!spec.cannot_train.empty()) return;
  spec.cannot_train = config.about(fmt::format("this model can be planned, but not trained or run: {}.", obstacle));
}

}  // namespace shardfit
