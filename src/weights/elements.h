// Weights as fp32 numbers, without libtorch.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "weights/weight_index.h"

namespace shardfit {

// Fills `into` with the tensor's elements from `first` on, the rows of a grown vocabulary included.
void read_elements(const StoredTensor& tensor, int64_t first, std::span<float> into);

// `from` holds as many elements as `into`, of a 16-bit type.
void widen_elements(const uint16_t* from, DType dtype, std::span<float> into);

// Rounded to nearest, ties to even.
std::vector<std::byte> narrowed(std::span<const float> values, DType dtype);

}  // namespace shardfit
