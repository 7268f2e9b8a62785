// Runs a job on its ranks, whoever starts them: shardfit on one node or on several, or another launcher.
#pragma once

#include <functional>

#include "config/load.h"

namespace shardfit {

// Both are given for `embed`, and neither for training.
struct EmbedFiles {
  Path texts;
  Path vectors;
};

// Returns the exit status, or throws.
int run_job(const std::function<Job(const RankCounter&)>& load, const EmbedFiles& embed = {});

}  // namespace shardfit
