// The keys and values of the tokens so far, and attention over them. One form serves the CPU and CUDA.
//
// T tokens, h query heads, g key/value heads, d head size, as in ops/ops.h.
#pragma once

#include "model/context.h"

namespace shardfit {

class KeyValueCache {
 public:
  // Some consecutive tokens of one sequence, in one layer.
  struct Piece {
    int64_t slot = 0;
    int64_t layer = 0;
    Range tokens;        // Those before them are in the slot already.
    int64_t prefix = 0;  // How many leading keys all queries see. At most tokens.end.
  };

  explicit KeyValueCache(const ModelContext& context);  // Each slot has room for context.longest_row tokens.

  // Stores the keys and values of qkv[T,(h+2g)d], and fills out[T,hd]. Arithmetic is fp32.
  void attend(const Tensor& out, const Tensor& qkv, const Piece& piece, const ops::AttentionShape& shape) const;

 private:
  Tensor widened(const Tensor& cached) const;

  Tensor cache_;  // [slots, layers, 2g, tokens, d]: the key heads, then the value heads.
  Tensor queries_;
  Tensor scores_;
  Tensor widened_;
};

}  // namespace shardfit
