// push_to_hub. Both functions do nothing for a job that does not ask for it.
#pragma once

#include "config/job.h"

namespace shardfit {

// Before the work: makes the repository. Throws UserError if the user may not write there, or if it is public and the
// job does not say so, or if it holds the base of the job's adapter, and RunError if the Hub cannot be reached.
void prepare_upload(const Job& job);

// Of `folder`, the model or adapter and its card: no log, no optimizer state, and no file that shardfit did not write.
// Throws RunError, whose message says how to upload them later.
void upload_result(const Job& job, const Path& folder);

}  // namespace shardfit
