// The input of the first layer. x and d_x are [tokens, hidden].
//
// Forward: look_up() for each vocabulary tile, then finish_embedding(). Backward: the same in reverse.
#pragma once

#include "model/batch.h"
#include "model/context.h"

namespace shardfit {

void look_up(const Batch::Lookup& lookup, const VocabularyTile& tile, const Tensor& weights, const Tensor& x);
void look_up_backward(const Batch::Lookup& lookup, const VocabularyTile& tile, const Tensor& gradient,
                      const Tensor& d_x);

// The family's scale, learned positions and dropout. `positions` is that table's unit, and empty if there is none.
void finish_embedding(const ModelContext& context, const Batch& batch, const UnitTensors& positions, const Tensor& x);
void finish_embedding_backward(const ModelContext& context, const Batch& batch, const UnitTensors& positions,
                               const Tensor& d_x);

}  // namespace shardfit
