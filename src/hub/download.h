// Files from the Hub into the cache: resumed, verified, and shared with other processes.
#pragma once

#include <string>
#include <vector>

#include "hub/cache.h"
#include "hub/hub_client.h"

namespace shardfit {

// Adds to the snapshot of `commit` those of `names` that it lacks, in order. `id` is for messages.
// Throws UserError for a refusal, and RunError for a full disk or a transfer that keeps failing.
void download(HubClient& hub, const RepoCache& cache, const std::string& id, const std::string& commit,
              const std::vector<std::string>& names, bool show_progress);

}  // namespace shardfit
