// The rates that `shardfit doctor` has measured, kept in the user's cache for the time model.
//
// They change which placement is thought fastest, and never a size. Ranks may see different files: each rank's rates
// travel in its hardware report, so all still make the same plan.
#pragma once

#include <string>

#include "base/files.h"
#include "hardware/hardware.h"

namespace shardfit {

struct Calibration {
  std::string hardware;  // From hardware_name().
  int local_ranks = 1;   // That were measured side by side.
  int threads = 1;       // Of each.
  Rates rates;           // Of one of them. 0: not measured.
  Path disk_folder;      // Where `rates.disk` was measured.
};

// The processor's model, after the card's if the rank has one.
std::string hardware_name(DeviceKind kind, const RankHardware& rank);

// "rates" in $SHARDFIT_CACHE, else in $XDG_CACHE_HOME/shardfit or ~/.cache/shardfit. Empty if none is set.
Path calibration_folder();

// Replaces what is stored for the same hardware and division of it, and returns the file. Throws RunError.
Path store_calibration(const Path& folder, const Calibration& calibration);

// Puts stored rates in place of the assumed ones of `node`, a single node. They come from the nearest division of the
// same hardware, scaled to this one. A damaged file is passed over with a warning.
void calibrate(Hardware& node, const Path& folder, const Path& offload_dir);

}  // namespace shardfit
