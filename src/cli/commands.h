// The commands. Each returns its exit status, or throws.
#pragma once

#include "cli/arguments.h"

namespace shardfit {

int train_command(Arguments arguments);
int plan_command(Arguments arguments);
int estimate_command(Arguments arguments);
int preview_command(Arguments arguments);

}  // namespace shardfit
