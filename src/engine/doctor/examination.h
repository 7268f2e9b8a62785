// One rank's part in `shardfit doctor`. It works through the streams, ops, copies and collectives that a job uses, and
// all ranks take each measurement at the same time, since in a job they share the machine too.
#pragma once

#include "launch/examination.h"
#include "platform/platform.h"

namespace shardfit {

void examine_rank(const ExaminationRequest& request, const Platform& platform);

}  // namespace shardfit
