// Cuts a model into groups.
#pragma once

#include <array>
#include <vector>

#include "data/dealing.h"
#include "hub/model_spec.h"
#include "plan/groups.h"

namespace shardfit {

// Rows of the embedding and of the head that form one group each, so that no buffer has their whole size.
struct VocabularyTile {
  int64_t first_id = 0;
  int64_t ids = 0;
  int embedding_group = 0;
  int head_group = 0;  // The same group if the two are tied.
};

struct ModelLayout {
  std::vector<Group> groups;          // Embedding tiles, layers, the final norm, then head tiles unless tied.
  std::vector<VocabularyTile> tiles;  // The first is the widest.
  int first_layer_group = 0;
  int final_norm_group = 0;
  std::array<int64_t, static_cast<int>(Role::kOther) + 1> role_offsets{};  // Within a layer's group; -1 if absent.
  int64_t elements = 0;                                                    // Of all groups, padding included.
  int64_t largest_group = 0;                                               // Its elements.
};

ModelLayout lay_out(const ModelSpec& spec, int ranks);

// Forward and backward, without recomputation.
RowCost row_cost(const ModelSpec& spec);

}  // namespace shardfit
