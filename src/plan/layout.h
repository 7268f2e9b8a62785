// Cuts a model into groups.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "arch/model_spec.h"
#include "arch/tuning.h"
#include "dataset/dealing.h"
#include "plan/block_buffers.h"
#include "shard/formats.h"

namespace shardfit {

// The groups that one piece of arithmetic needs at once, by index in their set. -1: none.
struct Unit {
  int trained = -1;
  int frozen = -1;

  bool is_trained() const { return trained >= 0; }
  friend bool operator==(const Unit&, const Unit&) = default;
};

// Rows of the embedding and of the head that form one group each, so that no buffer has their whole size.
struct VocabularyTile {
  int64_t first_id = 0;
  int64_t ids = 0;
  Unit embedding;
  Unit head;  // The same if the two are tied.
};

struct LayerLayout {
  // Within the trained or the frozen group of the slot's part.
  struct Place {
    int64_t offset = 0;
    bool trained = false;
  };

  // An adapter on some of the outputs of a slot's matrix. Its two tensors are in the trained group. The A's of one
  // slot lie back to back in the order of `adapters`, and so form one matrix.
  struct AdapterPlace : Adapter {
    int slot = 0;
    int64_t first_output = 0;
    int64_t outputs = 0;
    int64_t a_offset = 0;
    int64_t b_offset = 0;
  };

  BlockDescription block;     // With full names, and the buffer that adapters need.
  std::vector<Unit> units;    // For each part.
  std::vector<Place> places;  // For each slot.
  std::vector<int> buffers;   // For each of the block's, the index in ModelLayout::buffers.
  std::vector<AdapterPlace> adapters;
  std::vector<AdapterPlace> stack_adapters;  // Each has an A and a B for every matrix of its slot, in that slot's part.
  double forward_flops = 0;                  // For each token, attention left out.

  bool is_trained() const;
};

struct GroupSet {
  std::vector<Group> groups;
  int64_t elements = 0;    // Padding included.
  int64_t parameters = 0;  // Padding left out.
  int64_t largest = 0;     // Elements of one group.

  // Of frozen groups: the same two as they are stored, which is in words if they are packed.
  bool packed = false;
  int64_t stored = 0;
  int64_t largest_stored = 0;
  std::vector<MomentCounts> moments;  // Of each trained group, if the job has 8-bit moments.
};

struct TowerLayout;

struct ModelLayout {
  GroupSet trained;
  GroupSet frozen;
  std::shared_ptr<const TowerLayout> tower;  // Null unless the job reads images. See plan/tower.h.
  std::vector<VocabularyTile> tiles;         // The first is the widest.
  int64_t output_tiles = 0;                  // All of them, or none in a model without an output layer.
  std::optional<Unit> positions;
  std::vector<LayerLayout> layers;
  Unit final_norm;
  std::optional<Unit> score;
  int64_t first_backward_layer = 0;  // Nothing before this layer is trained, so the backward ends with it.

  std::vector<BlockBuffer> buffers;
  std::vector<AttentionLoad> attentions;  // The distinct shapes among the layers.
  double streamed = 0;                    // BlockCost's, for a mean layer.
  bool recurrent = false;                 // In any layer.

  int64_t experts = 0;     // Of a layer that has any.
  double stack_flops = 0;  // The part of cost.per_token that is in grouped products.
  double router_loss = 0;  // As in Tuning.

  int64_t largest_rank = 0;  // Of all the adapters on one slot together; 0 if there is none.
  int64_t widest_input = 0;  // Of any linear layer.
  double adapter_dropout = 0;
  bool has_dropout = false;  // In the adapters, or in the model itself.
  RowCost cost;              // Forward and backward, without recomputation.
};

ModelLayout lay_out(const ModelSpec& spec, int ranks, const Tuning& tuning = {});

}  // namespace shardfit
