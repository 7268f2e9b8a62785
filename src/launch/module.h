// Loads the engine, the part of shardfit that needs libtorch. It is a module: one for CPUs and one for CUDA.
//
// The modules lie beside the program, or else in SHARDFIT_MODULES, by default ../lib/shardfit from the program.
#pragma once

#include "base/dtype.h"

namespace shardfit {

// The address of `name`, an extern "C" function of the module for `kind`. The first call loads libtorch and the module,
// for the rest of the process's life, so a process must not fork after it. Throws UserError; never returns null.
void* engine_symbol(DeviceKind kind, const char* name);

}  // namespace shardfit
