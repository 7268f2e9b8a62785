// Cuts a model into groups.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "arch/model_spec.h"
#include "arch/tuning.h"
#include "dataset/dealing.h"
#include "shard/groups.h"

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
  struct Place {
    int64_t offset = -1;  // -1: the layer has no such tensor.
    bool trained = false;
  };

  // An adapter on some of the outputs of a role's matrix. Its two tensors are in the trained group. The A's of one
  // role lie back to back in the order of `adapters`, and so form one matrix.
  struct AdapterPlace : Adapter {
    Role role = Role::kOther;
    int64_t first_output = 0;
    int64_t outputs = 0;
    int64_t a_offset = 0;
    int64_t b_offset = 0;
  };

  Unit unit;
  std::array<Place, static_cast<int>(Role::kOther) + 1> places;  // By role.
  std::vector<AdapterPlace> adapters;
};

struct GroupSet {
  std::vector<Group> groups;
  int64_t elements = 0;    // Padding included.
  int64_t parameters = 0;  // Padding left out.
  int64_t largest = 0;     // Elements of one group.
};

struct ModelLayout {
  GroupSet trained;
  GroupSet frozen;
  std::vector<VocabularyTile> tiles;  // The first is the widest.
  int64_t output_tiles = 0;           // All of them, or none in a model without an output layer.
  std::optional<Unit> positions;
  std::vector<LayerLayout> layers;
  Unit final_norm;
  int64_t first_backward_layer = 0;  // Nothing before this layer is trained, so the backward ends with it.

  int64_t largest_rank = 0;  // Of all the adapters on one role together; 0 if there is none.
  int64_t layer_ranks = 0;   // Of all the adapters of one layer together, at most.
  double adapter_dropout = 0;
  bool has_dropout = false;  // In the adapters, or in the model itself.
  RowCost cost;              // Forward and backward, without recomputation.
};

ModelLayout lay_out(const ModelSpec& spec, int ranks, const Tuning& tuning = {});

}  // namespace shardfit
