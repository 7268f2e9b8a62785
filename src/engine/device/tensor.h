// The tensor type for interfaces. Only ever a view: arenas own the memory.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/dtype.h"

namespace shardfit {

using at::Tensor;

constexpr at::ScalarType scalar_type(DType type) {
  return type == DType::kFloat32 ? at::kFloat : type == DType::kBFloat16 ? at::kBFloat16 : at::kHalf;
}

}  // namespace shardfit
