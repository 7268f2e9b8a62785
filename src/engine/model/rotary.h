// The rotation of q and k by position, from tables of cosines and sines.
#pragma once

#include "model/batch.h"
#include "model/layer_weights.h"

namespace shardfit {

class RotaryTables {
 public:
  explicit RotaryTables(const ModelContext& context);

  void fill() const;  // Once, on the compute stream.

  // In place. Does nothing in a family without rotation.
  void rotate(const Tensor& qkv, const Batch::Pass& pass, bool windowed_layer, bool inverse) const;

  // The same after the norms of the heads, and the backward of both. See ops::norm_and_rotate().
  void norm_and_rotate(const Tensor& qkv, const Tensor& raw, const LayerWeights& weights, const Batch::Pass& pass,
                       bool windowed_layer, bool backward) const;

 private:
  Tensor table_of(bool windowed_layer) const;
  void fill(const Rotary& rotary, const Tensor& table) const;

  const ModelSpec& spec_;
  int64_t longest_row_;
  // [longest_row, r], and as much again for the family's second rotary. A long row's positions point into that half.
  Tensor tables_;
};

}  // namespace shardfit
