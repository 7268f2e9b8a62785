#include "arch/tower.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace shardfit {

std::vector<std::size_t> TowerSpec::mergers_after(int64_t layer) const {
  std::vector<std::size_t> found;
  for (std::size_t merger = 0; merger < mergers.size(); ++merger) {
    if (mergers[merger].source == layer) found.push_back(merger);
  }
  return found;
}

BlockDescription TowerSpec::describe_stem() const {
  BlockDescription whole;
  const Describer to(stack.blocks.front(), Side::kMixer, whole);
  std::vector<int64_t> shape{stack.hidden, 3, format.patch, format.patch};
  if (format.family != ImageFormat::Family::kGemma3) shape.insert(shape.begin() + 2, format.frames);
  to.weight(kPatchMatrix, {stored_name(patch_layer + ".weight"), shape, Role::kParameter});
  if (patch_bias) to.weight(kPatchBias, {stored_name(patch_layer + ".bias"), {stack.hidden}, Role::kParameter});
  if (!position_table.empty()) {
    to.weight(kPositions,
              {stored_name(position_table), {position_side * position_side, stack.hidden}, Role::kParameter});
  }
  return whole;
}

BlockDescription TowerSpec::describe_merger(const MergerSpec& merger) const {
  BlockDescription whole;
  const Describer to(stack.blocks.front(), Side::kMixer, whole);
  const int64_t width = joined_width(merger);
  if (!merger.patch_norm.empty()) to.norm(MergerSpec::kPatchNorm, stored_name(merger.patch_norm), stack.hidden);
  if (!merger.matrix.empty()) {  // transformers lists it before the norm.
    to.weight(MergerSpec::kMatrix, {stored_name(merger.matrix), {width, output}, Role::kParameter});
  }
  if (!merger.token_norm.empty()) {
    to.norm(MergerSpec::kTokenNorm, stored_name(merger.token_norm), width, merger.token_norm_kind);
  }
  if (merger.matrix.empty()) {
    to.linear(MergerSpec::kIn, {{stored_name(merger.in), width}}, width, /*bias=*/true);
    to.linear(MergerSpec::kOut, {{stored_name(merger.out), output}}, width, /*bias=*/true);
  }
  std::ranges::stable_sort(whole.slots, {}, &TensorSlot::role);
  return whole;
}

std::vector<TensorSpec> TowerSpec::all_tensors() const {
  std::vector<TensorSpec> tensors = describe_stem().tensors;
  const auto add = [&tensors](std::vector<TensorSpec> more) { std::ranges::move(more, std::back_inserter(tensors)); };
  for (int64_t layer = 0; layer < stack.layers; ++layer) add(stack.tensors_of_layer(layer));
  for (const MergerSpec& merger : mergers) add(describe_merger(merger).tensors);
  return tensors;
}

void TowerSpec::store_under(std::string root, std::string inner) {
  stored_root = std::move(root);
  stored_inner = std::move(inner);
  stack.layer_prefix = stored_name(blocks_module);
}

std::string TowerSpec::stored_name(const std::string& name) const {
  return stored_root + (name.starts_with(module) ? module + stored_inner + name.substr(module.size()) : name);
}

std::optional<std::string> TowerSpec::own_name(const std::string& stored) const {
  if (const std::string start = stored_name(module); stored.starts_with(start)) {
    return module + stored.substr(start.size());
  }
  if (stored.starts_with(stored_root + merger_module)) return stored.substr(stored_root.size());
  return std::nullopt;
}

ModelPart TowerSpec::part_of(const std::string& stored) const {
  const std::optional<std::string> name = own_name(stored);
  if (!name) return ModelPart::kLanguage;
  if (name->starts_with(merger_module)) return ModelPart::kMerger;
  return !deepstack_module.empty() && name->starts_with(deepstack_module) ? ModelPart::kDeepStack : ModelPart::kTower;
}

}  // namespace shardfit
