// The forward and backward of an MlpSpec.
#pragma once

#include "arch/mlp.h"
#include "model/branch.h"

namespace shardfit {

std::unique_ptr<BranchRunner> make_mlp(const MlpSpec& spec);

}  // namespace shardfit
