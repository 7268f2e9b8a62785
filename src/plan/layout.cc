#include "plan/layout.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "plan/group_formats.h"
#include "plan/tower.h"

namespace shardfit {
namespace {

// 256 bytes at 16 bits, which the fast GPU kernels want.
constexpr int64_t kAlignElements = 128;

// Bounds the logits of one tile. Wider tiles would multiply no faster.
constexpr int64_t kWidestTile = 16384;
constexpr int64_t kTileMultiple = 64;

// The Trainer exempts a LayerNorm by its class, and biases and other norms by their names. So it decays an RMSNorm that
// is called ln_1.
Segment segment_of(const TensorSpec& tensor, bool is_layer_norm = false) {
  const bool exempt = is_layer_norm || tensor.name.ends_with("bias") || tensor.name.ends_with("norm.weight");
  return {.name = tensor.name, .elements = tensor.elements(), .decay = !exempt};
}

class Builder {
 public:
  Builder(const ModelSpec& spec, int ranks, const Tuning& tuning) : spec_(spec), ranks_(ranks), tuning_(tuning) {}

  ModelLayout build() && {
    if (const TowerSpec* tower = spec_.used_tower()) add_tower(*tower);
    for (const BlockSpec& block : spec_.blocks) layout_.layers.push_back({describe(block)});
    cut_vocabulary();
    for (VocabularyTile& tile : layout_.tiles) tile.embedding = tile.head = add_tile(spec_.embedding, tile);
    if (spec_.positions) layout_.positions = add_alike({*spec_.positions});
    const bool trained_from_start = !layout_.trained.groups.empty();
    for (int64_t layer = 0; layer < spec_.layers; ++layer) add_layer(layout_.layers[layer], layer);
    layout_.final_norm = add_alike(spec_.final_norm);
    if (spec_.head) {
      for (VocabularyTile& tile : layout_.tiles) tile.head = add_tile(*spec_.head, tile);
    }
    if (spec_.score) layout_.score = add_alike(spec_.score->tensors, spec_.score->initial_bound);

    layout_.output_tiles = spec_.has_output ? std::ssize(layout_.tiles) : 0;
    sum_up_layers(trained_from_start);
    layout_.router_loss = tuning_.router_loss;
    layout_.has_dropout |=
        layout_.adapter_dropout + spec_.embedding_dropout + (spec_.score ? spec_.score->dropout : 0) > 0;
    if (spec_.has_output) {
      layout_.cost.per_target =
          (layout_.tiles[0].head.is_trained() ? 6 : 4) * static_cast<double>(spec_.vocabulary * spec_.hidden);
    }
    give_formats(layout_, spec_, tuning_, ranks_);
    return std::move(layout_);
  }

 private:
  // Its groups come first, as it does in the forward.
  void add_tower(const TowerSpec& spec) {
    Builder builder(spec.stack, ranks_, tuning_);
    TowerLayout tower{.stem = {spec.describe_stem()}, .patches_per_token = spec.patches_per_token()};
    builder.add_groups(tower.stem, "");
    for (int64_t layer = 0; layer < spec.stack.layers; ++layer) {
      builder.add_layer(builder.layout_.layers.emplace_back(LayerLayout{describe(spec.stack.blocks[layer])}), layer);
    }
    tower.mergers.reserve(spec.mergers.size());
    for (const MergerSpec& merger : spec.mergers) {
      builder.add_groups(tower.mergers.emplace_back(LayerLayout{spec.describe_merger(merger)}), "");
    }
    builder.sum_up_layers(tower.stem.is_trained());
    layout_.trained = std::exchange(builder.layout_.trained, {});
    layout_.frozen = std::exchange(builder.layout_.frozen, {});
    tower.stack = std::move(builder.layout_);

    RowCost& cost = layout_.cost;
    cost.per_patch_pair = tower.stack.cost.per_token_pair;
    cost.per_patch = tower.stack.cost.per_token +
                     (tower.stem.is_trained() ? 4 : 2) * static_cast<double>(spec.patch_inputs() * spec.stack.hidden);
    for (std::size_t merger = 0; merger < spec.mergers.size(); ++merger) {
      for (const TensorSpec& tensor : tower.mergers[merger].block.tensors) {
        const double flops = trained(tensor) ? 6 : tower.has_backward(spec, merger) ? 4 : 2;
        cost.per_patch +=
            flops * static_cast<double>(tensor.elements()) / static_cast<double>(spec.patches_per_token());
      }
    }
    layout_.tower = std::make_shared<const TowerLayout>(std::move(tower));
  }

  void sum_up_layers(bool trained_from_start) {
    while (!trained_from_start && layout_.first_backward_layer < spec_.layers &&
           !layout_.layers[layout_.first_backward_layer].is_trained()) {
      ++layout_.first_backward_layer;
    }
    layout_.adapter_dropout = tuning_.adapters.empty() ? 0 : tuning_.dropout;
    layout_.cost.per_token = 0;
    for (int64_t layer = 0; layer < spec_.layers; ++layer) sum_up(layout_.layers[layer], layer);
    layout_.streamed /= static_cast<double>(spec_.layers);
  }

  bool trained(const TensorSpec& tensor) const {
    return tensor.role != Role::kConstant && !tuning_.frozen.contains(tensor.name);
  }

  // A tile is no larger than a part of a layer, so that it fits the buffers that layers need anyway.
  void cut_vocabulary() {
    int64_t largest = 0;
    for (const LayerLayout& layer : layout_.layers) {
      std::vector<int64_t> parts(layer.block.parts);
      for (const TensorSlot& slot : layer.block.slots) {
        for (const TensorSlot::Piece& piece : slot.pieces) parts[slot.part] += piece.elements;
      }
      largest = std::max(largest, std::ranges::max(parts));
    }
    const int64_t width = std::clamp(round_down(largest / spec_.hidden, kTileMultiple), kTileMultiple, kWidestTile);
    for (int64_t first = 0; first < spec_.vocabulary; first += width) {
      layout_.tiles.push_back({first, std::min(width, spec_.vocabulary - first)});
    }
  }

  // Returns the segment's offset.
  int64_t append(Group& group, Segment segment, bool aligned) const {
    if (const auto rate = tuning_.rates.find(segment.name); rate != tuning_.rates.end()) segment.rate *= rate->second;
    segment.offset = round_up(group.elements, !aligned ? 1 : tuning_.narrow_moments ? kBlockElements : kAlignElements);
    group.elements = segment.offset + segment.elements;
    return group.segments.emplace_back(std::move(segment)).offset;
  }

  int add(GroupSet& set, Group group) const {
    if (group.segments.empty()) return -1;
    for (const Segment& segment : group.segments) set.parameters += segment.elements;
    group.elements = round_up(group.elements, kBlockElements * ranks_);
    set.elements += group.elements;
    set.largest = std::max(set.largest, group.elements);
    set.groups.push_back(std::move(group));
    return static_cast<int>(set.groups.size()) - 1;
  }

  Unit add_unit(Group group, bool is_trained) {
    return is_trained ? Unit{.trained = add(layout_.trained, std::move(group))}
                      : Unit{.frozen = add(layout_.frozen, std::move(group))};
  }

  // Tensors that are all trained or all frozen, back to back.
  Unit add_alike(const std::vector<TensorSpec>& tensors, double initial_bound = 0) {
    Group group;
    for (const TensorSpec& tensor : tensors) {
      append(group, segment_of(tensor, spec_.norm == NormKind::kLayer && tensor.shape.size() == 1), /*aligned=*/false);
      group.segments.back().initial_bound = initial_bound;
    }
    return add_unit(std::move(group), trained(tensors[0]));
  }

  Unit add_tile(const TensorSpec& matrix, const VocabularyTile& tile) {
    Segment rows = segment_of(matrix);
    rows.tensor_offset = tile.first_id * spec_.hidden;
    rows.elements = tile.ids * spec_.hidden;
    return add_unit({{rows}, rows.elements}, trained(matrix));
  }

  void add_layer(LayerLayout& layer, int64_t index) { add_groups(layer, spec_.prefix_of_layer(index)); }

  void add_groups(LayerLayout& layer, const std::string& prefix) {
    BlockDescription& block = layer.block;
    for (TensorSpec& tensor : block.tensors) tensor.name.insert(0, prefix);
    std::vector<Group> trained_parts(block.parts);
    std::vector<Group> frozen_parts(block.parts);
    for (const TensorSlot& slot : block.slots) {
      const bool is_trained = trained(block.tensors[slot.pieces[0].tensor]);
      Group& group = (is_trained ? trained_parts : frozen_parts)[slot.part];
      for (const TensorSlot::Piece& piece : slot.pieces) {
        Segment segment = segment_of(block.tensors[piece.tensor], slot.norm == NormKind::kLayer);
        segment.tensor_offset = piece.first;
        segment.elements = piece.elements;
        const bool first = &piece == slot.pieces.data();
        const int64_t offset = append(group, std::move(segment), /*aligned=*/first);
        if (first) layer.places.push_back({offset, is_trained});
      }
    }
    add_adapters(layer, trained_parts[0]);
    add_stack_adapters(layer, prefix, trained_parts);
    for (int part = 0; part < block.parts; ++part) {
      layer.units.push_back(
          {add(layout_.trained, std::move(trained_parts[part])), add(layout_.frozen, std::move(frozen_parts[part]))});
    }
  }

  void add_adapters(LayerLayout& layer, Group& group) {
    BlockDescription& block = layer.block;
    std::vector<Segment> bs;
    int64_t all_ranks = 0;
    for (int slot = 0; slot < std::ssize(block.slots) && block.slots[slot].role == Role::kMatrix; ++slot) {
      int64_t ranks = 0;
      int64_t end = 0;  // Of the outputs so far.
      for (const TensorSlot::Piece& piece : block.slots[slot].pieces) {
        const TensorSpec& matrix = block.tensors[piece.tensor];
        const int64_t outputs = matrix.shape[matrix.transposed ? 1 : 0];
        const int64_t inputs = matrix.elements() / outputs;
        end += outputs;
        layout_.widest_input = std::max(layout_.widest_input, inputs);
        const auto found = tuning_.adapters.find(matrix.name);
        if (found == tuning_.adapters.end()) continue;

        const Adapter& adapter = found->second;
        const Segment a{.name = adapter_tensor(matrix.name, 'A'),
                        .elements = adapter.rank * inputs,
                        .initial_bound = 1 / std::sqrt(static_cast<double>(inputs))};
        layer.adapters.push_back({adapter, slot, end - outputs, outputs, append(group, a, /*aligned=*/ranks == 0)});
        bs.push_back(
            {.name = adapter_tensor(matrix.name, 'B'), .elements = outputs * adapter.rank, .rate = tuning_.b_rate});
        ranks += adapter.rank;
      }
      layout_.largest_rank = std::max(layout_.largest_rank, ranks);
      all_ranks += ranks;
    }
    for (std::size_t i = 0; i < bs.size(); ++i) layer.adapters[i].b_offset = append(group, bs[i], /*aligned=*/true);
    if (all_ranks == 0) return;
    const Extent extent = block.parts > 1 ? Extent::kSweep : Extent::kPass;
    block.buffers.push_back({{"saved_adapters", {all_ranks}, extent}, BufferUse::kSaved, Side::kMixer, kAdapterInputs});
  }

  void add_stack_adapters(LayerLayout& layer, const std::string& prefix, std::vector<Group>& parts) const {
    BlockDescription& block = layer.block;
    std::map<std::string, int64_t> dealt;  // The matrices of each stack that are in earlier parts.
    int64_t rank = 0;
    for (int index = 0; index < std::ssize(block.slots); ++index) {
      const TensorSlot& slot = block.slots[index];
      const auto found = tuning_.adapters.find(prefix + slot.stack);
      if (found == tuning_.adapters.end()) continue;
      const Adapter& adapter = found->second;
      const int64_t outputs = slot.shape[block.tensors[slot.pieces[0].tensor].transposed ? 2 : 1];
      const int64_t inputs = slot.shape[1] * slot.shape[2] / outputs;
      const auto place = [&](Segment segment, int64_t width) {
        segment.tensor_offset = dealt[slot.stack] * adapter.rank * width;
        segment.elements = slot.shape[0] * adapter.rank * width;
        return append(parts[slot.part], std::move(segment), /*aligned=*/true);
      };
      const double bound = 1 / std::sqrt(static_cast<double>(inputs));
      const int64_t a = place({.name = adapter_tensor(found->first, 'A'), .initial_bound = bound}, inputs);
      const int64_t b = place({.name = adapter_tensor(found->first, 'B'), .rate = tuning_.b_rate}, outputs);
      layer.stack_adapters.push_back({adapter, index, 0, outputs, a, b});
      dealt[slot.stack] += slot.shape[0];
      rank = std::max(rank, adapter.rank);
    }
    if (rank == 0) return;
    const Room room{block.picks * rank};
    block.buffers.push_back({{"expert_adapter_narrow", room}, BufferUse::kScratch, Side::kMixer, kStackNarrow});
    block.buffers.push_back(
        {{"expert_adapter_gradient", room}, BufferUse::kScratch, Side::kMixer, kStackNarrowGradient});
  }

  // Each weight takes 2 FLOP forward, 2 to pass the gradient on, and 2 for its own gradient.
  void sum_up(LayerLayout& layer, int64_t index) {
    const BlockDescription& block = layer.block;
    double trained_weights = 0;  // That a token meets.
    double frozen_weights = 0;
    for (std::size_t slot = 0; slot < block.slots.size(); ++slot) {
      for (const TensorSlot::Piece& piece : block.slots[slot].pieces) {
        (layer.places[slot].trained ? trained_weights : frozen_weights) +=
            block.slots[slot].share * static_cast<double>(piece.elements);
      }
    }
    for (const LayerLayout::AdapterPlace& adapter : layer.adapters) {
      const TensorSlot& slot = block.slots[adapter.slot];
      const int64_t inputs = slot.shape[block.tensors[slot.pieces[0].tensor].transposed ? 0 : 1];
      trained_weights += static_cast<double>(adapter.rank * (inputs + adapter.outputs));
    }
    for (const LayerLayout::AdapterPlace& adapter : layer.stack_adapters) {
      const TensorSlot& slot = block.slots[adapter.slot];
      trained_weights +=
          slot.share * static_cast<double>(slot.shape[0] * adapter.rank * (slot.shape[1] + slot.shape[2]));
    }
    layer.forward_flops = 2 * (trained_weights + frozen_weights) + block.cost.per_token;

    const bool backward = index >= layout_.first_backward_layer;
    const double times = backward ? 3 : 1;
    RowCost& cost = layout_.cost;
    cost.per_token += 6 * trained_weights + (backward ? 4 : 2) * frozen_weights + times * block.cost.per_token;
    cost.per_token_pair += times * block.cost.per_token_pair;
    if (block.cost.window > 0) cost.per_windowed_pair += times * block.cost.per_token_pair;
    cost.window = std::max(cost.window, block.cost.window);

    for (std::size_t i = 0; i < block.slots.size(); ++i) {
      const TensorSlot& slot = block.slots[i];
      if (slot.role != Role::kStack) continue;
      const double flops = layer.places[i].trained ? 6 : backward ? 4 : 2;
      layout_.stack_flops += flops * slot.share * static_cast<double>(slot.shape[0] * slot.shape[1] * slot.shape[2]);
    }
    layout_.experts = std::max(layout_.experts, block.experts);

    layer.buffers = add_block_buffers(block.buffers, index, spec_.layers, layout_.buffers);
    if (block.attention && std::ranges::count(layout_.attentions, *block.attention) == 0) {
      layout_.attentions.push_back(*block.attention);
    }
    layout_.streamed += block.cost.streamed;
    layout_.recurrent |= block.recurrent;
    layout_.has_dropout |= block.has_dropout;
  }

  const ModelSpec& spec_;
  int ranks_;
  const Tuning& tuning_;
  ModelLayout layout_;
};

}  // namespace

bool LayerLayout::is_trained() const { return std::ranges::any_of(units, &Unit::is_trained); }

ModelLayout lay_out(const ModelSpec& spec, int ranks, const Tuning& tuning) {
  return Builder(spec, ranks, tuning).build();
}

}  // namespace shardfit
