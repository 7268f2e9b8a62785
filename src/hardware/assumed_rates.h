// The rates that the time model assumes until `shardfit doctor` has measured them.
#pragma once

#include "hardware/cards.h"
#include "hardware/hardware.h"

namespace shardfit {

// For one of a node's `local_ranks` ranks, with `threads` cores of its own.
Rates gpu_rates(const Card& card, int threads, int local_ranks);
Rates cpu_rates(int threads, int local_ranks);

}  // namespace shardfit
