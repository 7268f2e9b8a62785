// Ranks that read their inputs for themselves may have read different ones, and would then train nonsense or hang.
#pragma once

#include "launch/engine.h"

namespace shardfit {

// What must be the same on every rank, as one text: the settings that shape the result or the order of collectives, the
// tokens, the model's configuration and a sample of each weight. Paths and memory limits may differ.
std::string describe_job(const PreparedJob& prepared);

// Throws UserError, naming what differs, unless two such texts are the same.
void check_same_job(const std::string& own, int rank, const std::string& of_rank_0);

}  // namespace shardfit
