// The check before a job on a GPU: every op that the job uses, against the portable form on the CPU.
#pragma once

#include <c10/core/Device.h>

#include "platform/platform.h"

namespace shardfit {

// Switches off, with one warning, the fused kernels that disagree or cannot run. Throws RunError if an op disagrees
// even so, because the loss would be wrong.
void check_ops_at_start(c10::Device device, const OpUse& job, int compute_capability);

}  // namespace shardfit
