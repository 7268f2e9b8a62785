// The decoder of Qwen3.5 and 3.6: gated DeltaNets, with gated attention in every few layers.
#pragma once

#include "arch/family.h"

namespace shardfit {

// Gives every layer its mixer and a dense feed-forward. `default_kv_heads` is for a config that names none.
void read_qwen3_5(const ConfigFile& config, ModelSpec& spec, int64_t default_kv_heads);

}  // namespace shardfit
