#include "arch/family.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "family_files.h"

namespace shardfit {

#define SHARDFIT_DECLARE(name) std::vector<Family> name##_families();
SHARDFIT_FAMILY_FILES(SHARDFIT_DECLARE)
#undef SHARDFIT_DECLARE

const std::vector<Family>& all_families() {
  static const std::vector<Family> families = [] {
    std::vector<Family> all;
#define SHARDFIT_ADD(name) std::ranges::copy(name##_families(), std::back_inserter(all));
    SHARDFIT_FAMILY_FILES(SHARDFIT_ADD)
#undef SHARDFIT_ADD
    std::ranges::sort(all, {}, &Family::model_type);
    return all;
  }();
  return families;
}

std::vector<std::string> family_side_files() {
  std::vector<std::string> files;
  for (const Family& family : all_families()) {
    if (family.side_file != nullptr) files.emplace_back(family.side_file);
  }
  return files;
}

void repeat_block(ModelSpec& spec, const BranchSpec& mixer, const BranchSpec& feed_forward) {
  spec.blocks.assign(spec.layers, {.hidden = spec.hidden,
                                   .norm = spec.norm,
                                   .norm_epsilon = spec.norm_epsilon,
                                   .mixer = mixer,
                                   .feed_forward = feed_forward});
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

int64_t implied_head_dim(const ConfigFile& config, int64_t hidden, int64_t heads, const std::string& heads_key) {
  const int64_t head_dim = hidden / heads;
  if (head_dim < 1 || head_dim > kMaxHeadDim) {
    config.reject(heads_key,
                  fmt::format("is {}, which with a hidden size of {} makes heads of size {}; the limits are 1 and {}",
                              heads, hidden, head_dim, kMaxHeadDim));
  }
  return head_dim;
}

int64_t read_kv_heads(const ConfigFile& config, int64_t heads, const std::string& key, int64_t fallback) {
  const int64_t kv_heads = config.is_null(key) ? heads : config.integer(key, 1, kMaxHeads, fallback);
  if (heads % kv_heads != 0) {
    config.reject(key, fmt::format("is {}{}, but must divide num_attention_heads, which is {}", kv_heads,
                                   config.has(key) ? "" : " by default", heads));
  }
  return kv_heads;
}

Activation read_activation(const ConfigFile& config, ModelSpec& spec, const std::string& key, Activation fallback) {
  const std::string name = config.text(key, "");
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new" || name == "gelu_fast") return Activation::kGeluTanh;
  if (!name.empty()) {
    forbid_training(
        config, spec,
        fmt::format("{} is {}. Use a model with silu, gelu_pytorch_tanh or gelu_new", key, in_quotes(name)));
  }
  return fallback;
}

void forbid_training(const ConfigFile& config, ModelSpec& spec, std::string_view obstacle) {
  if (!spec.cannot_train.empty()) return;
  spec.cannot_train = config.about(fmt::format("this model can be planned, but not trained or run: {}.", obstacle));
}

}  // namespace shardfit
