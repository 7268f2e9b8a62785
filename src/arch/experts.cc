#include "arch/experts.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace shardfit {
namespace {

// A group is small beside a card, and its products still fill one.
constexpr int64_t kMostGroupElements = 160'000'000;
constexpr int64_t kFewestGroups = 4;

const char* fused_name(WeightId id) { return id == ExpertsSpec::kIn ? "gate_up_proj" : "down_proj"; }

// Gives each group its run of `tensors`, which together have `shape`.
void deal_to_groups(const ExpertsSpec& experts, const Describer& to, WeightId id, std::vector<int64_t> shape,
                    const std::vector<TensorSpec>& tensors, const std::string& stack = {}) {
  std::vector<TensorSlot::Piece> all;
  all.reserve(tensors.size());
  for (const TensorSpec& tensor : tensors) all.push_back(to.tensor(tensor));
  const int64_t each = experts.fused ? 0 : std::ssize(all) / experts.count;
  const int64_t size = experts.group_size(to.hidden());
  for (int64_t first = 0; first < experts.count; first += size) {
    const int64_t count = shape[0] = std::min(size, experts.count - first);
    std::vector<TensorSlot::Piece> pieces(all.begin() + first * each, all.begin() + (first + count) * each);
    const int64_t elements = all[0].elements / experts.count;
    if (experts.fused) pieces.push_back({all[0].tensor, first * elements, count * elements});
    to.weight(id, shape, std::move(pieces), static_cast<int>(first / size) + 1,
              static_cast<double>(experts.rule.picks) / static_cast<double>(experts.count));
    to.whole().slots.back().stack = stack;
  }
}

// All tokens of a sweep go through one group before any goes through the next, so most buffers are a sweep's. The
// sorted ones have a row for each pick, wherever the picks fall.
void describe_routed(const ExpertsSpec& experts, const Describer& to) {
  using E = ExpertsSpec;
  using enum ElementKind;
  constexpr Extent kSweep = Extent::kSweep;
  const int64_t hidden = to.hidden();
  const int64_t picks = experts.rule.picks;
  for (const WeightId id : {E::kIn, E::kOut}) {
    const TensorSpec whole = experts.whole_stack(id, hidden);
    deal_to_groups(experts, to, id, whole.shape, experts.stored_stack(id, hidden), whole.name);
    if (!experts.bias) continue;
    const TensorSpec bias{fmt::format("{}.experts.{}_bias", experts.module, fused_name(id)),
                          {experts.count, id == E::kIn ? 2 * experts.width : hidden},
                          Role::kParameter};
    deal_to_groups(experts, to, id == E::kIn ? E::kInBias : E::kOutBias, bias.shape, {bias});
  }
  to.save(E::kInput, {"saved_expert_input", {hidden}, kSweep});
  to.save(E::kScores, {"saved_router_scores", {experts.count}, kSweep, kFloat, "the router's logits"});
  to.save(E::kPicks, {"saved_picks", {picks}, kSweep, kIndex});
  to.save(E::kRows, {"saved_pick_rows", {picks}, kSweep, kIndex});
  to.save(E::kTokens, {"saved_row_tokens", {picks}, kSweep, kIndex});
  to.save(E::kStarts, {"saved_expert_starts", {.fixed = experts.count + 1}, kSweep, kIndex});
  to.save(E::kRowWeights, {"saved_row_weights", {picks}, kSweep, kFloat});
  to.save(E::kProjected, {"saved_expert_in", {picks * 2 * experts.width}});  // A group's backward makes it again.
  to.scratch(E::kPickWeights, {"pick_weights", {picks}, Extent::kTile, kFloat});
  to.scratch(E::kSorted, {"expert_rows", {picks * hidden}, kSweep});
  to.scratch(E::kActivated, {"expert_activation", {picks * experts.width}});
  to.scratch(E::kSortedGradient, {"expert_row_gradient", {picks * hidden}, kSweep});
  to.scratch(E::kRowWeightGradient, {"row_weight_gradient", {picks}, kSweep, kFloat});
  to.scratch(E::kLogitGradient, {"router_gradient", {experts.count}});
  if (experts.bias) to.scratch(E::kBiasInput, {"expert_bias_input", {picks}});
  if (!experts.preference.empty()) {
    to.scratch(E::kPreferences,
               {E::kPreferenceBuffer, {.fixed = (experts.layer + 1) * experts.count}, Extent::kTile, kFloat});
  }
  // Three gathers, which read and write, and two sums.
  to.whole().cost.streamed += static_cast<double>(picks * (8 * hidden + 9 * experts.width));
}

void describe_shared(const ExpertsSpec& experts, const Describer& to) {
  using E = ExpertsSpec;
  const std::string prefix = fmt::format("{}.{}.", experts.module, experts.shared);
  const int64_t width = experts.shared_width;
  to.linear(E::kSharedIn, {{prefix + "gate_proj", width}, {prefix + "up_proj", width}}, to.hidden(), /*bias=*/false);
  to.linear(E::kSharedOut, {{prefix + "down_proj", to.hidden()}}, width, /*bias=*/false);
  to.save(
      E::kSharedProjected,
      {"saved_shared_in", {2 * width}, Extent::kSweep, ElementKind::kCompute, "the shared expert's first projection"});
  to.scratch(E::kSharedActivated, {"mlp_activation", {width}});
  to.whole().cost.streamed += 9.0 * static_cast<double>(width);
  if (experts.shared_gate.empty()) return;
  to.linear(E::kSharedGate, {{fmt::format("{}.{}", experts.module, experts.shared_gate), 1}}, to.hidden(),
            /*bias=*/false);
  to.save(E::kSharedWeight, {"saved_shared_weight", {1}, Extent::kSweep, ElementKind::kFloat});
  to.scratch(E::kSharedWeightGradient, {"shared_weight_gradient", {1}, Extent::kTile, ElementKind::kFloat});
}

}  // namespace

int64_t ExpertsSpec::group_size(int64_t hidden) const {
  const auto needed = static_cast<std::uint64_t>(ceil_div(count * 3 * width * hidden, kMostGroupElements));
  return ceil_div(count, std::max(kFewestGroups, static_cast<int64_t>(std::bit_ceil(needed))));
}

TensorSpec ExpertsSpec::whole_stack(WeightId id, int64_t hidden) const {
  const int64_t outputs = id == kIn ? 2 * width : hidden;
  const int64_t inputs = id == kIn ? hidden : width;
  return {fmt::format("{}.experts.{}.weight", kExpertsModule, fused_name(id)),
          {count, transposed ? inputs : outputs, transposed ? outputs : inputs},
          Role::kStack,
          transposed};
}

std::vector<TensorSpec> ExpertsSpec::stored_stack(WeightId id, int64_t hidden) const {
  if (fused) {
    TensorSpec whole = whole_stack(id, hidden);
    whole.name = fmt::format("{}.experts.{}", module, fused_name(id));
    return {whole};
  }
  std::vector<TensorSpec> tensors;
  for (int64_t expert = 0; expert < count; ++expert) {
    for (int matrix = id == kIn ? 0 : 2; matrix < (id == kIn ? 2 : 3); ++matrix) {
      tensors.push_back({fmt::format("{}.experts.{}.{}.weight", module, expert, split_names.at(matrix)),
                         id == kIn ? std::vector{width, hidden} : std::vector{hidden, width}, Role::kStack});
    }
  }
  return tensors;
}

void ExpertsSpec::describe(const Describer& to) const {
  BlockDescription& whole = to.whole();
  const std::size_t first = whole.tensors.size();
  to.linear(kRouter, {{fmt::format("{}.{}", module, router), count}}, to.hidden(), bias);
  whole.tensors[first].router = true;
  whole.experts = count;
  whole.picks = rule.picks;
  describe_routed(*this, to);
  if (!shared.empty()) describe_shared(*this, to);
}

std::string with_new_experts_module(std::string name) {
  const std::string_view old = kOldExpertsModule;
  if (const std::size_t at = name.find(old); at != std::string::npos) name.replace(at, old.size(), kExpertsModule);
  return name;
}

std::vector<Stack> stacks_of(const ModelSpec& spec) {
  std::vector<Stack> stacks;
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    const auto* experts = spec.blocks[layer].feed_forward.kind.as<ExpertsSpec>();
    if (experts == nullptr) continue;
    const std::string prefix = spec.prefix_of_layer(layer);
    for (const WeightId id : {ExpertsSpec::kIn, ExpertsSpec::kOut}) {
      Stack& stack = stacks.emplace_back(
          Stack{*experts, id, experts->whole_stack(id, spec.hidden), experts->stored_stack(id, spec.hidden)});
      stack.whole.name.insert(0, prefix);
      for (TensorSpec& tensor : stack.stored) tensor.name.insert(0, prefix);
    }
  }
  return stacks;
}

}  // namespace shardfit
