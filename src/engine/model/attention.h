// The forward and backward of an AttentionSpec, and its key-value cache.
#pragma once

#include "arch/attention.h"
#include "model/branch.h"
#include "model/rotary.h"

namespace shardfit {

// The arguments outlive the result.
std::unique_ptr<BranchRunner> make_attention(const AttentionSpec& spec, const RotaryTables& rotary);

}  // namespace shardfit
