// What `accelerate launch` tells the Trainer through the environment.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

// Sets the precision, the device and the DeepSpeed file, where the job does not. Comes before that file is read.
void adopt_accelerate_variables(Settings& settings, Problems& problems);

// Refuses those entries of accelerator_config that would change a step. The others have no effect.
void check_accelerator_config(Settings& settings, Problems& problems);

}  // namespace shardfit::config
