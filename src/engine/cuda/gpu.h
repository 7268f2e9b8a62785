// Runs the fused kernels on a card.
#pragma once

#include "ops/fused_gpu.h"

namespace shardfit {

// On the current device of the first caller, since a process drives one card. Each kernel is compiled and loaded at its
// first launch. Null if the build has no kernels.
ops::fused::Gpu* cuda_gpu();

}  // namespace shardfit
