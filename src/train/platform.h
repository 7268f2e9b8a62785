// For code that is linked into both engine modules.
#pragma once

#include "train/run.h"

namespace shardfit {

// That of the module which holds the caller. Defined in train/main.cc and in cuda/main.cc.
const Platform& module_platform();

}  // namespace shardfit
