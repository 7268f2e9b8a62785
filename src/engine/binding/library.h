// What python/deepspeed_api calls, as the operators and classes of torch's namespace "shardfit". torch converts the
// arguments and releases the interpreter's lock, so no symbol of Python is linked.
#pragma once

#include "platform/platform.h"

namespace shardfit {

// Once in a process.
void register_library(const Platform& platform);

}  // namespace shardfit
