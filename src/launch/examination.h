// The border between `shardfit doctor` and the engine module, which does the examining.
#pragma once

#include <functional>

#include "hardware/checkup.h"
#include "launch/engine.h"

namespace shardfit {

struct ExaminationRequest {
  World world;
  DeviceKind kind;
  RankHardware hardware;
  Path disk_folder;                                                // Empty: the disk is not examined.
  std::function<void(const Checkup&, const ShareText&)> conclude;  // Called while the ranks are still together.
  FailRank fail;
};

}  // namespace shardfit

// What each module exports. All ranks call it.
extern "C" void shardfit_examine_rank(const shardfit::ExaminationRequest& request);
