// The token embedding, one vocabulary tile at a time. x and d_x are [tokens, hidden].
#pragma once

#include "model/batch.h"
#include "model/context.h"

namespace shardfit {

inline void embed(const Batch::Lookup& lookup, const VocabularyTile& tile, const Tensor& weights, const Tensor& x) {
  ops::copy_rows(x, lookup.tokens, matrix_at(weights, 0, tile.ids, x.size(1)), lookup.ids);
}

inline void embed_backward(const Batch::Lookup& lookup, const VocabularyTile& tile, const Tensor& gradient,
                           const Tensor& d_x) {
  ops::add_rows(matrix_at(gradient, 0, tile.ids, d_x.size(1)), lookup.ids.narrow(0, 0, lookup.with_gradient), d_x,
                lookup.tokens.narrow(0, 0, lookup.with_gradient));
}

}  // namespace shardfit
