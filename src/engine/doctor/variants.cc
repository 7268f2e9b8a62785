#include "doctor/variants.h"

#include <algorithm>

#include "arch/attention.h"
#include "arch/experts.h"
#include "arch/mlp.h"
#include "arch/tower.h"

namespace shardfit {
namespace {

constexpr double kSomeCap = 3;

template <class Value>
void add_once(std::vector<Value>& values, Value value) {
  if (std::find(values.begin(), values.end(), value) == values.end()) values.push_back(value);
}

// A row that is shorter than its window is run without one, and evaluation has no dropout.
void add_variants(const AttentionSpec& attention, Variants& used) {
  AttentionVariant variant{.score_cap = attention.score_cap > 0,
                           .prefix = attention.prefix,
                           .tower_head_dim = attention.both_ways ? attention.head_dim : 0};
  add_once(used.attentions, variant);
  variant.window = attention.window > 0;
  add_once(used.attentions, variant);
  variant.dropout = used.backward && attention.dropout > 0;
  add_once(used.attentions, variant);
  used.rotary |= attention.rotated > 0 && !attention.fuses_norms();
  used.head_norms |= attention.fuses_norms();
  add_once(used.rotary_pairs, attention.rotary_pairs);
  used.head_dim = attention.head_dim;
  used.grouped_queries |= attention.kv_heads < attention.heads;
}

void add_variants(const BlockSpec& block, Variants& used) {
  for (const TensorSlot& slot : describe(block).slots) {
    used.bias |= slot.role == Role::kBias;
    if (slot.norm) add_once(used.norms, *slot.norm);
  }
  used.dropout |= used.backward && block.mixer.dropout + block.feed_forward.dropout > 0;
  if (const auto* attention = block.mixer.kind.as<AttentionSpec>()) add_variants(*attention, used);
  if (const auto* mlp = block.feed_forward.kind.as<MlpSpec>()) {
    add_once(used.activations, mlp->activation);
    add_once(used.gates, mlp->gated);
  }
  if (const auto* experts = block.feed_forward.kind.as<ExpertsSpec>(); experts != nullptr && !experts->shared.empty()) {
    add_once(used.activations, Activation::kSilu);
    add_once(used.gates, true);
  }
}

}  // namespace

Variants all_variants(DType compute) {
  Variants all{.norms = {NormKind::kRms, NormKind::kRmsPlusOne, NormKind::kLayer},
               .activations = {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu, Activation::kQuickGelu},
               .gates = {false, true},
               .rotary_pairs = {false, true},
               .logit_caps = {0, kSomeCap},
               .gradients = {at::kFloat},
               // The last has all that only the portable kernel does on a GPU.
               .attentions = {{},
                              {.window = true},
                              {.tower_head_dim = 72},
                              {.window = true, .spans = true},
                              {.score_cap = true, .dropout = true, .prefix = true}}};
  if (compute == DType::kBFloat16) all.gradients.push_back(at::kBFloat16);
  return all;
}

Variants variants_of(const OpUse& job) {
  const ModelSpec& spec = job.spec;
  const bool trains = job.gradient.has_value();
  Variants used{.backward = trains,
                .cast_update = trains && job.compute != DType::kFloat32,
                .loss = trains && spec.has_output,
                .bias = false,
                .rotary = false,
                .head_norms = false,
                .dropout = trains && job.tuning.dropout + spec.embedding_dropout > 0,
                .soft_cap = spec.has_output && spec.logit_cap > 0,
                .norms = {spec.norm},
                .logit_caps = {spec.logit_cap > 0 ? kSomeCap : 0},
                .gradients = {at::kFloat},
                .grouped_queries = false};
  if (const TowerSpec* tower = spec.used_tower()) {
    for (const BlockSpec& block : tower->stack.blocks) add_variants(block, used);
    if (tower->mergers.front().matrix.empty()) {
      add_once(used.activations, Activation::kGelu);
      add_once(used.gates, false);
    }
    if (tower->tokens_attend_both_ways) add_once(used.attentions, {.window = true, .spans = true});
  }
  for (const BlockSpec& block : spec.blocks) add_variants(block, used);
  used.bias_backward = trains && used.bias;
  used.head_norms_backward = trains && used.head_norms;
  if (job.gradient == DType::kBFloat16) used.gradients.push_back(at::kBFloat16);
  return used;
}

}  // namespace shardfit
