// What `train` and `sft` refuse, the trainer whose job it is may run on shardfit's engine.
#pragma once

#include <string>
#include <string_view>

#include "cli/arguments.h"

namespace shardfit {

// To append to an error's message: the same job as a line for `shardfit run`. Empty unless a model or a method was
// refused.
std::string peer_hint(std::string_view error, Arguments arguments, Dialect dialect);

}  // namespace shardfit
