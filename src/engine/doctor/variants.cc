#include "doctor/variants.h"

#include <algorithm>

namespace shardfit {
namespace {

constexpr double kSomeCap = 3;

bool is_linear_bias(const TensorSpec& tensor) {
  return tensor.role == Role::kQkvBias || tensor.role == Role::kAttentionOutBias || tensor.role == Role::kMlpInBias ||
         tensor.role == Role::kMlpOutBias;
}

// A row that is shorter than its window is run without one, and evaluation has no dropout.
std::vector<AttentionVariant> attentions_of(const ModelSpec& spec, bool trains) {
  const AttentionVariant plain{.score_cap = spec.score_cap > 0, .prefix = spec.prefix_end_id.has_value()};
  const bool window = std::ranges::any_of(spec.windows, [](int64_t keys) { return keys > 0; });
  std::vector<AttentionVariant> variants{plain};
  if (window) variants.emplace_back(plain).window = true;
  if (trains && spec.attention_dropout > 0) variants.emplace_back(variants.back()).dropout = true;
  return variants;
}

}  // namespace

Variants all_variants(DType compute) {
  Variants all{.norms = {NormKind::kRms, NormKind::kRmsPlusOne, NormKind::kLayer},
               .activations = {Activation::kSilu, Activation::kGeluTanh},
               .gates = {false, true},
               .rotary_pairs = {false, true},
               .logit_caps = {0, kSomeCap},
               .gradients = {at::kFloat},
               // The last has all that only the portable kernel does on a GPU.
               .attentions = {{}, {.window = true}, {.score_cap = true, .dropout = true, .prefix = true}}};
  if (compute == DType::kBFloat16) all.gradients.push_back(at::kBFloat16);
  return all;
}

Variants variants_of(const OpUse& job) {
  const ModelSpec& spec = job.spec;
  const bool trains = job.gradient.has_value();
  const bool bias = std::ranges::any_of(spec.layer_tensors, is_linear_bias);
  const bool head_norms = std::ranges::count(spec.layer_tensors, Role::kQueryNorm, &TensorSpec::role) > 0;
  Variants used{.backward = trains,
                .cast_update = trains && job.compute != DType::kFloat32,
                .loss = trains && spec.has_output,
                .bias = bias,
                .bias_backward = trains && bias,
                .rotary = !spec.rotary.frequencies.empty() && !head_norms,
                .head_norms = head_norms,
                .head_norms_backward = trains && head_norms,
                .dropout = trains && std::max({job.tuning.dropout, spec.embedding_dropout, spec.residual_dropout}) > 0,
                .soft_cap = spec.has_output && spec.logit_cap > 0,
                .norms = {spec.norm},
                .activations = {spec.activation},
                .gates = {spec.gated_mlp},
                .rotary_pairs = {spec.rotary_pairs},
                .logit_caps = {spec.logit_cap > 0 ? kSomeCap : 0},
                .gradients = {at::kFloat},
                .attentions = attentions_of(spec, trains),
                .head_dim = spec.head_dim,
                .grouped_queries = spec.kv_heads < spec.heads};
  if (job.gradient == DType::kBFloat16) used.gradients.push_back(at::kBFloat16);
  return used;
}

}  // namespace shardfit
