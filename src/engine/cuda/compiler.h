// Compiles the fused kernels with NVRTC, which every CUDA build of torch brings along. It needs no GPU.
#pragma once

#include <string>

#include "ops/fused_gpu.h"

namespace shardfit {

constexpr const char* kKernelEntry = "entry";  // The one function in what compile_kernel() returns.

bool built_with_fused_kernels();

// Machine code for that card; or, for a card that is newer than NVRTC, PTX, which the driver compiles further.
// Uses the launch's kernel, type and size of arguments. Throws RunError, also if NVRTC cannot be loaded.
std::string compile_kernel(const ops::fused::Launch& launch, int compute_capability);

}  // namespace shardfit
