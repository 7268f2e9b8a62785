// What `accelerate launch` tells the Trainer through the environment.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

// Sets the precision, the device and the DeepSpeed file, where the job does not. Comes before that file is read.
void adopt_accelerate_variables(Settings& settings, Problems& problems);

// Takes over what would change a step's rows.
void read_accelerator_config(Settings& settings);

}  // namespace shardfit::config
