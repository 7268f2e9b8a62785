// What `shardfit doctor` finds on one rank.
#pragma once

#include <string>
#include <vector>

#include "hardware/hardware.h"

namespace shardfit {

enum class CheckResult { kPassed, kFailed, kSkipped };

struct Check {
  std::string area;  // "fp32 ops", "copies", "collectives", "disk"
  std::string name;
  CheckResult verdict = CheckResult::kPassed;
  std::string detail;
};

struct Checkup {
  std::string host;
  std::string hardware;  // From hardware_name().
  int threads = 1;
  Bytes memory;  // That a job could use on its device.
  std::vector<Check> checks;
  Rates rates;           // 0: not measured.
  bool crowded = false;  // Its threads had to share their cores while the rates were measured.
};

}  // namespace shardfit
