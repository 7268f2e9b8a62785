// LLaMA-Factory's `tokenized_path`: a job's rows as tokens, in a folder that the datasets library loads.
#pragma once

#include "config/job.h"
#include "dataset/dataset.h"

namespace shardfit {

// If the folder has rows, they take the place of the job's data sets. Not so where shardfit wrote it and those data
// sets are here: keep_saved_tokens() then checks that it still holds them. Throws UserError.
void adopt_saved_tokens(Job& job);

// After the job's own data sets have been read. Writes the folder if it is missing or empty and `may_write` is set.
// Throws UserError if it holds other rows, and RunError.
void keep_saved_tokens(Job& job, const Dataset& dataset, bool may_write);

}  // namespace shardfit
