// A rank's life, from meeting the others to the saved model. The engine modules differ only in what they pass here.
#pragma once

#include "launch/engine.h"
#include "platform/platform.h"

namespace shardfit {

// Returns only if the job is done. A failure, or a stop that a signal asked for, ends the process.
void run_rank(const RankRequest& request, const Platform& platform);

}  // namespace shardfit
