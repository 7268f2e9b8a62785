// The forward and backward of a DeltaNetSpec, and its recurrent state in generation.
#pragma once

#include "arch/delta_net.h"
#include "model/branch.h"

namespace shardfit {

std::unique_ptr<BranchRunner> make_delta_net(const DeltaNetSpec& spec);

}  // namespace shardfit
