#include "model/layer_weights.h"

namespace shardfit {
namespace {

Tensor part_of(const Tensor& flat, int64_t offset, at::IntArrayRef shape) {
  return flat.defined() ? flat.narrow(0, offset, c10::multiply_integers(shape)).view(shape) : Tensor();
}

// Gives `linear`, which has its matrix, the adapters of that slot.
void view_adapters(const LayerLayout& layout, int64_t layer, int slot, const UnitTensors& unit, Linear& linear) {
  int64_t ranks = 0;
  int64_t a_offset = 0;
  for (int64_t i = 0; i < std::ssize(layout.adapters); ++i) {
    const LayerLayout::AdapterPlace& place = layout.adapters[i];
    if (place.slot < slot) linear.ranks_before += place.rank;
    if (place.slot != slot) continue;
    if (ranks == 0) a_offset = place.a_offset;
    const auto b = [&](const Tensor& flat) { return part_of(flat, place.b_offset, {place.outputs, place.rank}); };
    linear.adapters.push_back({Range{0, place.outputs}.shifted(place.first_output), Range{ranks, ranks + place.rank},
                               place.scale, site_of(layer, Site::kFirstAdapter, i), b(unit.trained), b(unit.gradient)});
    ranks += place.rank;
  }
  if (ranks == 0) return;
  linear.a = part_of(unit.trained, a_offset, {ranks, linear.matrix.size(1)});
  linear.d_a = part_of(unit.gradient, a_offset, {ranks, linear.matrix.size(1)});
}

StackAdapter view_stack_adapter(const LayerLayout& layout, int slot, const UnitTensors& unit) {
  const auto place = std::ranges::find(layout.stack_adapters, slot, &LayerLayout::AdapterPlace::slot);
  if (place == layout.stack_adapters.end()) return {};
  const std::vector<int64_t>& shape = layout.block.slots[slot].shape;
  const std::array a{shape[0], place->rank, shape[1] * shape[2] / place->outputs};
  const std::array b{shape[0], place->outputs, place->rank};
  return {part_of(unit.trained, place->a_offset, a), part_of(unit.trained, place->b_offset, b),
          part_of(unit.gradient, place->a_offset, a), part_of(unit.gradient, place->b_offset, b), place->scale};
}

}  // namespace

std::array<BranchWeights, 2> view_weights(const LayerLayout& layout, int64_t layer, double norm_epsilon, int part,
                                          const UnitTensors& unit, bool has_tokens) {
  std::array<BranchWeights, 2> branches;
  std::vector<Tensor> written;  // By the first tile.
  for (int index = 0; index < std::ssize(layout.places); ++index) {
    const TensorSlot& slot = layout.block.slots[index];
    if (slot.part != part) continue;
    const auto [offset, trained] = layout.places[index];
    const Tensor value = part_of(trained ? unit.trained : unit.frozen, offset, slot.shape);
    const Tensor gradient = trained ? part_of(unit.gradient, offset, slot.shape) : Tensor();
    if (slot.role == Role::kMatrix || slot.role == Role::kStack) written.push_back(gradient);

    BranchWeights& branch = branches[static_cast<int>(slot.side)];
    if (slot.role == Role::kMatrix) {
      const bool transposed = layout.block.tensors[slot.pieces[0].tensor].transposed;
      Linear& linear = branch.linears[LinearId{slot.id}];
      linear.matrix = transposed ? value.t() : value;
      linear.d_matrix = transposed && gradient.defined() ? gradient.t() : gradient;
      view_adapters(layout, layer, index, unit, linear);
      written.push_back(linear.d_a);
      for (const Linear::Adapter& adapter : linear.adapters) written.push_back(adapter.d_b);
    } else if (slot.role == Role::kBias) {
      Linear& linear = branch.linears[LinearId{slot.id}];
      linear.bias = value;
      linear.d_bias = gradient;
    } else if (slot.role == Role::kNormBias) {
      NormLayer& norm = branch.norms[NormId{slot.id}];
      norm.weights.bias = value;
      norm.d_bias = gradient;
    } else if (slot.norm) {
      NormLayer& norm = branch.norms[NormId{slot.id}];
      norm.weights = {*slot.norm, norm_epsilon, value, norm.weights.bias};
      norm.d_weight = gradient;
    } else {
      const StackAdapter adapter = view_stack_adapter(layout, index, unit);
      branch.others[WeightId{slot.id}] = {value, gradient, adapter};
      written.insert(written.end(), {adapter.d_a, adapter.d_b});
    }
  }
  std::erase_if(written, [has_tokens](const Tensor& gradient) { return !has_tokens || !gradient.defined(); });
  unit.zero_if_blank(std::move(written));
  return branches;
}

}  // namespace shardfit
