// Whether a job may go on from a checkpoint. One that no key asked for must be the very same job's.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/resume.h"

namespace shardfit {

// Gives the job the checkpoint's global batch and order of rows, and says so if it would have had others.
// Throws UserError in place of that, if the resume is automatic and more than the rank count has changed.
void keep_batch(Job& job, const EarlierRun& earlier, int ranks);
bool same_batch(const BatchSettings& saved, const BatchSettings& now, int ranks);

// Throws UserError that names what has changed, or returns warnings of the changes that are allowed.
// The base's tensors are compared only if `now` has them.
std::vector<std::string> check_resumable(const PreparedJob& prepared, const Fingerprint& now,
                                         const EarlierRun& earlier);

}  // namespace shardfit
