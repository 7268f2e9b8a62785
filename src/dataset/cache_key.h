// Everything that a job's token file depends on, as one digest.
#pragma once

#include <string>

#include "dataset/preparation.h"

namespace shardfit {

// Reads the data files and the tokenizer's. Throws UserError.
Digest cache_key(const DataJob& job, const Encoding& encoding);

// The data files' sizes and times of change, to tell whether they were written to while they were read.
std::string file_stamps(const DataJob& job);

}  // namespace shardfit
