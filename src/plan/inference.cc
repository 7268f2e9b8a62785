#include "plan/inference.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "plan/reserve.h"
#include "plan/tower.h"

namespace shardfit {
namespace {

constexpr int64_t kPassTokens = 512;  // A prompt goes through in pieces. Longer ones would multiply no faster.
constexpr int64_t kScoreElements = int64_t{4} << 20;  // Attention takes as many queries at a time as fit these.
constexpr Bytes kLoadingChunk = mib(2);
// Allowances for each id of the vocabulary.
constexpr Bytes kTokenizerPerId{256};
constexpr Bytes kSamplerPerId{48};

Placement place(const ModelSpec& spec, const InferenceShape& shape) {
  // A prompt that attends both ways cannot be cut into pieces.
  const int64_t piece = spec.prefix_end_id ? shape.context : std::min(kPassTokens, shape.context);
  int64_t pass = std::max(piece, shape.sequences);
  const TowerSpec* tower = spec.used_tower();
  const int64_t patches = tower == nullptr ? 0 : std::max(shape.image_patches, tower->patches_per_token());
  if (tower != nullptr && tower->tokens_attend_both_ways) pass = std::max(pass, patches / tower->patches_per_token());
  return {.compute = shape.compute,
          .limits = {.tokens = pass,
                     .targets = shape.sequences,
                     .rows = shape.sequences,
                     .pass_tokens = pass,
                     .patches = patches,
                     .largest_image = patches},
          .frozen = shape.compute};
}

// The layers and the head work in the buffers of a training pass whose activations are not kept.
std::vector<Buffer> buffers_of_a_pass(const BufferInputs& inputs, const Placement& placement) {
  std::vector<Buffer> buffers = list_buffers(inputs, placement, {});
  std::erase_if(buffers, [](const Buffer& buffer) {
    if (buffer.category == Category::kReserve) return buffer.name == "attention_temporaries";
    return buffer.category != Category::kActivations || buffer.name == "layer_inputs" ||
           buffer.name == "tower_inputs" || buffer.name == "merger_inputs";
  });
  return buffers;
}

std::vector<Buffer> list_inference_buffers(const BufferInputs& inputs, const InferencePlan& plan) {
  const ModelSpec& spec = inputs.spec;
  const auto [compute, context, sequences, image_patches] = plan.shape;
  const Bytes element = size_of(compute);
  const int64_t pass = plan.placement.limits.pass_tokens;
  int64_t heads = 1;  // Each is the largest of any layer.
  int64_t queries = 0;
  int64_t keys = 0;
  for (const AttentionLoad& shape : inputs.layout.attentions) {
    heads = std::max(heads, shape.heads);
    queries = std::max(queries, pass * shape.heads * shape.head_dim);
    keys = std::max(keys, context * shape.kv_heads * shape.head_dim);
  }
  const int64_t scores = std::clamp(kScoreElements, heads * context, heads * context * pass);

  std::vector<Buffer> buffers = buffers_of_a_pass(inputs, plan.placement);
  const auto add = [&](std::string_view name, Category category, Tier tier, Lifetime lifetime, Bytes size) {
    buffers.push_back({name, category, tier, lifetime, {round_up(size.count, kBufferAlignment)}});
  };
  const auto scratch = [&](std::string_view name, Bytes size) {
    add(name, Category::kActivations, Tier::kDevice, Lifetime::kPass, size);
  };
  const GroupSet& frozen = inputs.layout.frozen;
  if (const Bytes size = delta_rule_temporaries(inputs, plan.placement.limits, 0); size.count > 0) {
    add("delta_rule_temporaries", Category::kReserve, Tier::kDevice, Lifetime::kPass, size);
  }
  add("weights", Category::kWeights, Tier::kDevice, Lifetime::kRun,
      element * inputs.layout.trained.elements + size_of(frozen.packed ? kPackedWord : compute) * frozen.stored);
  if (frozen.packed)
    add("unpacked", Category::kCommunication, Tier::kDevice, Lifetime::kLayer, element * frozen.largest);
  for (const BlockBuffer& buffer : inputs.layout.buffers) {
    if (buffer.use != BufferUse::kCached) continue;
    add(buffer.name, Category::kActivations, Tier::kDevice, Lifetime::kRun,
        size_of(buffer.element, compute) * (buffer.cached(spec.layers, context) * sequences));
  }
  if (const TowerSpec* tower = spec.used_tower()) {
    scratch("tower_residuals", element * (2 * plan.placement.limits.patches * tower->stack.hidden));
    add("attention_temporaries", Category::kReserve, Tier::kDevice, Lifetime::kPass,
        tower_temporaries(inputs, plan.placement, /*trains=*/false));
  }
  scratch("residuals", element * (2 * pass * spec.hidden));
  scratch("attention_queries", kFloatSize * queries);
  scratch("attention_scores", kFloatSize * scores);
  if (compute != DType::kFloat32) scratch("attention_widened", kFloatSize * (2 * keys));
  scratch("next_logits", kFloatSize * (sequences * spec.vocabulary));
  add("next_logits", Category::kActivations, Tier::kHost, Lifetime::kPass, kFloatSize * (sequences * spec.vocabulary));
  add("staging", Category::kCommunication, Tier::kHost, Lifetime::kLayer, kLoadingChunk * 2);
  add("attention_masks", Category::kReserve, Tier::kDevice, Lifetime::kPass, Bytes{2} * (scores / heads));
  add("tokenizer_and_sampler", Category::kReserve, Tier::kHost, Lifetime::kRun,
      (kTokenizerPerId + kSamplerPerId) * spec.vocabulary);
  return buffers;
}

// What a tier needs and has. Pooled RAM is one tier.
struct InferenceDemand {
  Bytes needed;
  Bytes available;
  std::string where;
};

std::vector<InferenceDemand> demands_of(const InferencePlan& plan) {
  const RankHardware& rank = plan.hardware.ranks.front();
  const NodeHardware& node = plan.hardware.nodes.front();
  const Bytes device = total(plan.buffers, Tier::kDevice);
  const Bytes host = total(plan.buffers, Tier::kHost);
  if (node.pooled) return {{device + host, rank.budget + node.host.value_or(Bytes{}), "of RAM"}};
  return {{device, rank.budget, "on the " + rank.name}, {host, node.host.value_or(host), "of host memory"}};
}

bool is_met(const InferenceDemand& demand) { return demand.needed <= demand.available; }

}  // namespace

Hardware as_one_rank(const Hardware& node) {
  Hardware one = node;
  one.ranks.resize(1);
  for (std::size_t rank = 1; rank < node.ranks.size(); ++rank) {
    if (node.kind == DeviceKind::kCpu) one.ranks[0].budget += node.ranks[rank].budget;
  }
  one.ranks[0].threads = usable_cores();
  return one;
}

ModelLayout lay_out_for_inference(const ModelSpec& spec, Tuning tuning, DType compute) {
  tuning.beside_packed = compute;
  tuning.narrow_moments = false;
  return lay_out(spec, 1, tuning);
}

InferencePlan plan_inference(const ModelSpec& spec, const Tuning& tuning, const InferenceShape& shape,
                             const Hardware& hardware, Bytes data) {
  const ModelLayout layout = lay_out_for_inference(spec, tuning, shape.compute);
  InferencePlan plan{.shape = shape, .hardware = hardware, .placement = place(spec, shape)};
  plan.buffers = list_inference_buffers({.spec = spec,
                                         .layout = layout,
                                         .kind = hardware.kind,
                                         .hardware = hardware.ranks.front(),
                                         .longest_row = shape.context,
                                         .data = data},
                                        plan);
  plan.fits = std::ranges::all_of(demands_of(plan), is_met);
  return plan;
}

std::string describe_shortfall(const InferencePlan& plan) {
  std::vector<std::string> parts;
  for (const InferenceDemand& demand : demands_of(plan)) {
    if (is_met(demand)) continue;
    parts.push_back(fmt::format("{} {}, where {} may be used", format_bytes(demand.needed), demand.where,
                                format_bytes(demand.available)));
  }
  return fmt::format("with {} of weights in {} and room for {}, it needs {}",
                     format_bytes(total(plan.buffers, Tier::kDevice, Category::kWeights)), name_of(plan.shape.compute),
                     counted(plan.shape.context, "token"), join(parts, ", and "));
}

}  // namespace shardfit
