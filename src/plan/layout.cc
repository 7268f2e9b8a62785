#include "plan/layout.h"

#include <algorithm>

#include "base/text.h"

namespace shardfit {
namespace {

// 256 bytes at 16 bits, which the fast GPU kernels want.
constexpr int64_t kAlignElements = 128;

// Bounds the logits of one tile. Wider tiles would multiply no faster.
constexpr int64_t kWidestTile = 16384;
constexpr int64_t kTileMultiple = 64;

// The Trainer exempts biases and norms, by name.
bool decays(const TensorSpec& tensor) {
  const std::string name = lower(tensor.name);
  return name.find("bias") == std::string::npos && name.find("norm") == std::string::npos;
}

// Not yet padded for sharding. Tensors of one role stay adjacent.
Group group_of(const std::vector<TensorSpec>& tensors) {
  Group group;
  const TensorSpec* previous = nullptr;
  for (const TensorSpec& tensor : tensors) {
    if (previous == nullptr || previous->role != tensor.role) group.elements = round_up(group.elements, kAlignElements);
    group.segments.push_back({tensor.name, 0, group.elements, tensor.elements(), decays(tensor)});
    group.elements += tensor.elements();
    previous = &tensor;
  }
  return group;
}

Group tile_of(const TensorSpec& matrix, const VocabularyTile& tile, int64_t hidden) {
  return {{{matrix.name, tile.first_id * hidden, 0, tile.ids * hidden, decays(matrix)}}, tile.ids * hidden};
}

}  // namespace

ModelLayout lay_out(const ModelSpec& spec, int ranks) {
  ModelLayout layout;
  const auto add = [&](Group group) {
    group.elements = round_up(group.elements, kBlockElements * ranks);
    layout.elements += group.elements;
    layout.largest_group = std::max(layout.largest_group, group.elements);
    layout.groups.push_back(std::move(group));
    return static_cast<int>(layout.groups.size()) - 1;
  };

  const Group layer = group_of(spec.layer_tensors);
  layout.role_offsets.fill(-1);
  for (std::size_t i = spec.layer_tensors.size(); i-- > 0;) {
    layout.role_offsets[static_cast<int>(spec.layer_tensors[i].role)] = layer.segments[i].offset;
  }

  // A tile is no larger than a layer, so that it fits the buffers that layers need anyway.
  const int64_t width = std::clamp(round_down(layer.elements / spec.hidden, kTileMultiple), kTileMultiple, kWidestTile);
  for (int64_t first = 0; first < spec.vocabulary; first += width) {
    VocabularyTile tile{first, std::min(width, spec.vocabulary - first)};
    tile.embedding_group = tile.head_group = add(tile_of(spec.embedding, tile, spec.hidden));
    layout.tiles.push_back(tile);
  }
  layout.first_layer_group = static_cast<int>(layout.groups.size());
  for (int64_t index = 0; index < spec.layers; ++index) add(group_of(spec.tensors_of_layer(index)));
  layout.final_norm_group = add(group_of(spec.final_norm));
  if (spec.head) {
    for (VocabularyTile& tile : layout.tiles) tile.head_group = add(tile_of(*spec.head, tile, spec.hidden));
  }
  return layout;
}

RowCost row_cost(const ModelSpec& spec) {
  int64_t layer_weights = 0;
  for (const TensorSpec& tensor : spec.layer_tensors) layer_weights += tensor.elements();
  return {.per_token = 6.0 * static_cast<double>(spec.layers * layer_weights),
          .per_target = 6.0 * static_cast<double>(spec.vocabulary * spec.hidden),
          .per_token_pair = 6.0 * static_cast<double>(spec.layers * spec.attention_width())};
}

}  // namespace shardfit
