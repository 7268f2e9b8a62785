// Reads what a run has left on disk so far, for the report.
#pragma once

#include "base/json.h"

namespace shardfit {

struct RunFiles {
  Path folder;
  Path log;  // Empty if a run has its plan, but no log yet.
  bool ours = false;
};

// `given` is a log file, a run's or a checkpoint's folder, or a folder of ms-swift's versions, of which the newest is
// taken. Throws UserError.
RunFiles find_run(const Path& given);

// One entry of the page's list of runs; page/page.js names its fields. Throws UserError.
Json describe_run(const RunFiles& files);

}  // namespace shardfit
