#include "plan/layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace shardfit {
namespace {

// 256 bytes at 16 bits, which the fast GPU kernels want.
constexpr int64_t kAlignElements = 128;

// Bounds the logits of one tile. Wider tiles would multiply no faster.
constexpr int64_t kWidestTile = 16384;
constexpr int64_t kTileMultiple = 64;

// The Trainer exempts a LayerNorm by its class, and biases and other norms by their names. So it decays an RMSNorm that
// is called ln_1.
Segment segment_of(const TensorSpec& tensor, const ModelSpec& spec) {
  const bool is_layer_norm = spec.norm == NormKind::kLayer && tensor.shape.size() == 1;
  const bool exempt = is_layer_norm || tensor.name.ends_with(".bias") || tensor.name.ends_with("norm.weight");
  return {.name = tensor.name, .elements = tensor.elements(), .decay = !exempt};
}

// Returns the segment's offset.
int64_t append(Group& group, Segment segment, bool aligned) {
  segment.offset = aligned ? round_up(group.elements, kAlignElements) : group.elements;
  group.elements = segment.offset + segment.elements;
  return group.segments.emplace_back(std::move(segment)).offset;
}

class Builder {
 public:
  Builder(const ModelSpec& spec, int ranks, const Tuning& tuning) : spec_(spec), ranks_(ranks), tuning_(tuning) {}

  ModelLayout build() && {
    cut_vocabulary();
    for (VocabularyTile& tile : layout_.tiles) tile.embedding = tile.head = add_tile(spec_.embedding, tile);
    if (spec_.positions) layout_.positions = add_alike({*spec_.positions});
    const bool trained_from_start = !layout_.trained.groups.empty();
    for (int64_t layer = 0; layer < spec_.layers; ++layer) layout_.layers.push_back(add_layer(layer));
    layout_.final_norm = add_alike(spec_.final_norm);
    if (spec_.head) {
      for (VocabularyTile& tile : layout_.tiles) tile.head = add_tile(*spec_.head, tile);
    }

    layout_.output_tiles = spec_.has_output ? std::ssize(layout_.tiles) : 0;
    while (!trained_from_start && layout_.first_backward_layer < spec_.layers &&
           !layout_.layers[layout_.first_backward_layer].unit.is_trained()) {
      ++layout_.first_backward_layer;
    }
    layout_.adapter_dropout = tuning_.adapters.empty() ? 0 : tuning_.dropout;
    layout_.has_dropout =
        layout_.adapter_dropout + spec_.embedding_dropout + spec_.attention_dropout + spec_.residual_dropout > 0;
    layout_.cost = cost();
    return std::move(layout_);
  }

 private:
  bool trained(const TensorSpec& tensor) const { return !tuning_.frozen.contains(tensor.name); }

  // A tile is no larger than a layer, so that it fits the buffers that layers need anyway.
  void cut_vocabulary() {
    int64_t layer = 0;
    for (const TensorSpec& tensor : spec_.layer_tensors) layer += tensor.elements();
    const int64_t width = std::clamp(round_down(layer / spec_.hidden, kTileMultiple), kTileMultiple, kWidestTile);
    for (int64_t first = 0; first < spec_.vocabulary; first += width) {
      layout_.tiles.push_back({first, std::min(width, spec_.vocabulary - first)});
    }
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
  Unit add_alike(const std::vector<TensorSpec>& tensors) {
    Group group;
    for (const TensorSpec& tensor : tensors) append(group, segment_of(tensor, spec_), /*aligned=*/false);
    return add_unit(std::move(group), trained(tensors[0]));
  }

  Unit add_tile(const TensorSpec& matrix, const VocabularyTile& tile) {
    Segment rows = segment_of(matrix, spec_);
    rows.tensor_offset = tile.first_id * spec_.hidden;
    rows.elements = tile.ids * spec_.hidden;
    return add_unit({{rows}, rows.elements}, trained(matrix));
  }

  LayerLayout add_layer(int64_t index) {
    LayerLayout layer;
    Group trained_part;
    Group frozen_part;
    const std::vector<TensorSpec> tensors = spec_.tensors_of_layer(index);
    for (const TensorSpec& tensor : tensors) {
      LayerLayout::Place& place = layer.places[static_cast<int>(tensor.role)];
      const bool first_of_role = place.offset < 0;
      const int64_t offset =
          append(trained(tensor) ? trained_part : frozen_part, segment_of(tensor, spec_), first_of_role);
      if (first_of_role) place = {offset, trained(tensor)};
    }

    add_adapters(layer, trained_part, tensors);
    layer.unit = {add(layout_.trained, std::move(trained_part)), add(layout_.frozen, std::move(frozen_part))};
    return layer;
  }

  void add_adapters(LayerLayout& layer, Group& group, const std::vector<TensorSpec>& tensors) {
    std::array<int64_t, std::tuple_size_v<decltype(layer.places)>> outputs_before{};  // By role.
    auto ranks_before = outputs_before;
    std::vector<Segment> bs;
    for (const TensorSpec& matrix : tensors) {
      if (matrix.shape.size() != 2) continue;
      const int64_t outputs = matrix.shape[spec_.transposed ? 1 : 0];
      const int64_t inputs = matrix.elements() / outputs;
      const int64_t first_output = outputs_before[static_cast<int>(matrix.role)];
      outputs_before[static_cast<int>(matrix.role)] += outputs;
      const auto found = tuning_.adapters.find(matrix.name);
      if (found == tuning_.adapters.end()) continue;

      const Adapter& adapter = found->second;
      int64_t& ranks = ranks_before[static_cast<int>(matrix.role)];
      SHARDFIT_ASSERT(ranks == 0 || layer.adapters.back().role == matrix.role);  // A role's matrices are neighbours.
      const Segment a{.name = adapter_tensor(matrix.name, 'A'),
                      .elements = adapter.rank * inputs,
                      .initial_bound = 1 / std::sqrt(static_cast<double>(inputs))};
      layer.adapters.push_back({adapter, matrix.role, first_output, outputs, append(group, a, /*aligned=*/ranks == 0)});
      bs.push_back(
          {.name = adapter_tensor(matrix.name, 'B'), .elements = outputs * adapter.rank, .rate = tuning_.b_rate});
      ranks += adapter.rank;
      layout_.largest_rank = std::max(layout_.largest_rank, ranks);
    }
    layout_.layer_ranks = std::max(layout_.layer_ranks, std::reduce(ranks_before.begin(), ranks_before.end()));
    for (std::size_t i = 0; i < bs.size(); ++i) layer.adapters[i].b_offset = append(group, bs[i], /*aligned=*/true);
  }

  // Each weight takes 2 FLOP forward, 2 to pass the gradient on, and 2 for its own gradient.
  RowCost cost() const {
    const auto elements = [](const GroupSet& set, int group) {
      int64_t sum = 0;
      if (group < 0) return 0.0;
      for (const Segment& segment : set.groups[group].segments) sum += segment.elements;
      return static_cast<double>(sum);
    };
    RowCost cost{.per_token = 0};
    for (int64_t layer = 0; layer < spec_.layers; ++layer) {
      const Unit unit = layout_.layers[layer].unit;
      const bool backward = layer >= layout_.first_backward_layer;
      cost.per_token +=
          6 * elements(layout_.trained, unit.trained) + (backward ? 4 : 2) * elements(layout_.frozen, unit.frozen);
      const double per_pair = (backward ? 6 : 2) * static_cast<double>(spec_.attention_width());
      cost.per_token_pair += per_pair;
      if (!spec_.windows.empty() && spec_.windows[layer] > 0) {
        cost.per_windowed_pair += per_pair;
        cost.window = std::max(cost.window, spec_.windows[layer]);
      }
    }
    if (spec_.has_output) {
      cost.per_target =
          (layout_.tiles[0].head.is_trained() ? 6 : 4) * static_cast<double>(spec_.vocabulary * spec_.hidden);
    }
    return cost;
  }

  const ModelSpec& spec_;
  int ranks_;
  const Tuning& tuning_;
  ModelLayout layout_;
};

}  // namespace

ModelLayout lay_out(const ModelSpec& spec, int ranks, const Tuning& tuning) {
  return Builder(spec, ranks, tuning).build();
}

}  // namespace shardfit
