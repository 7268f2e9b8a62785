// Why a run stops whose steps are not finite.
#pragma once

#include "train/step.h"

namespace shardfit {

// Runs the step that was just skipped again, under a probe. A collective, with the same message on every rank.
std::string diagnose(Rank& rank, Step& step, const RowList& examples, FailedStep failed);

}  // namespace shardfit
