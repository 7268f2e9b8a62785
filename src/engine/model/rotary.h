// The tables of cosines and sines by which q and k are rotated.
#pragma once

#include "model/context.h"

namespace shardfit {

class RotaryTables {
 public:
  explicit RotaryTables(const ModelContext& context);

  void fill() const;  // Once, on the compute stream.

  // Fills the rows after the plain positions', one for each token that has several: `axes` are its position, and then
  // one for each of ModelSpec::rotary_axes. Each is int32 [tokens].
  void compose(const std::vector<Tensor>& axes) const;

  Tensor table_of(bool windowed_layer) const;  // As ops::rotary() takes it.

  // A table that turns nothing, and multiplies as ModelSpec::query_growth says. Undefined if no query would change.
  Tensor query_growth() const;

 private:
  void fill(const Rotary& rotary, const Tensor& table) const;

  const ModelSpec& spec_;
  int64_t longest_row_;
  // [longest_row, r], and as much again for the family's second rotary. A long row's positions point into that half.
  // Or, in place of that half, the rows that compose() fills.
  Tensor tables_;
};

}  // namespace shardfit
