// The value that the rows of added tokens start from.
#pragma once

#include <vector>

#include "weights/weight_index.h"

namespace shardfit {

// The mean of the rows of a stored matrix with `width` columns. Reads it piece by piece.
std::vector<float> mean_row(const StoredTensor& matrix, int64_t width);

}  // namespace shardfit
