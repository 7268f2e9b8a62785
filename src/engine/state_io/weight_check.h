// Refuses weights from which no loss could be computed, as they are read.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/dtype.h"
#include "base/files.h"

namespace shardfit {

// Elements of one tensor, on the host and as its file has them.
struct WeightsAsRead {
  const Path& file;
  std::string_view name;
  DType type;
  const void* values;
  int64_t count;
  int64_t first_index;  // Within the tensor.
};

// Throws UserError for NaN, infinity, or a value that becomes infinite when it is rounded to `compute`.
void check_weights(const WeightsAsRead& weights, DType compute);

}  // namespace shardfit
