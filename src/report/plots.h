// The PNG files of a run's curves.
#pragma once

#include "checkpoint/own_files.h"
#include "config/job.h"

namespace shardfit {

// Draws the output folder's trainer_state.json under the file names of the job's dialect. Throws what
// Companion does.
void write_plots(const OutputSettings& output, OwnFiles& own);

}  // namespace shardfit
