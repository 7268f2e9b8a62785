// The keys of preference training in both dialects, and what they mean for a Job.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

Section llamafactory_preference_keys();
KeyTable with_rlhf_keys(KeyTable table);  // Makes the table of `swift sft` that of `swift rlhf`.

// These set the job's task too. Call them before the other keys of the data are read.
void read_llamafactory_stage(Settings& settings, Job& job);
void read_rlhf(Settings& settings, Job& job);

}  // namespace shardfit::config
