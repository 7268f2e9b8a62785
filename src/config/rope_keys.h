// rope_scaling, in either dialect.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

// `positions` is the length that a scaling without a factor is to reach, or 0 if the job gives none.
RopeScaling read_rope_scaling(Settings& settings, int64_t positions);

}  // namespace shardfit::config
