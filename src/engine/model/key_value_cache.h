// Attention over the keys and values of the tokens so far. One form serves the CPU and CUDA.
//
// T tokens, h query heads, g key/value heads, d head size, as in ops/ops.h.
#pragma once

#include "model/batch.h"

namespace shardfit {

// Stores the keys and values of qkv[T,(h+2g)d] in `cache`, which is the row's in one layer, and fills out[T,hd].
// sinks[h] may be undefined. Arithmetic is fp32.
void attend_with_cache(const ModelContext& context, const Tensor& out, const Tensor& qkv, const Tensor& cache,
                       const CachedRow& row, const ops::AttentionShape& shape, const Tensor& sinks);

}  // namespace shardfit
