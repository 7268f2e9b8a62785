// LLaMA-Factory's `tokenized_path`: a job's rows as tokens, in a folder that the datasets library loads.
#pragma once

#include "config/job.h"
#include "dataset/dataset.h"

namespace shardfit {

// If the folder has rows and the job names no `dataset`, they become its data. Returns the folder then, and otherwise
// an empty path. Throws UserError.
Path adopt_saved_tokens(Job& job);

// Of an adopted folder. Throws UserError if shardfit wrote it with another vocabulary or template.
void check_adopted_tokens(const Path& folder, const DataSettings& data, const Tokenizer& tokenizer);

// load_dataset() for the job's own data sets. Writes the folder if it is missing or empty and `may_write` is set.
// Throws UserError if it holds other rows, whoever wrote them, and RunError.
Dataset load_beside_saved_tokens(Job& job, const Tokenizer& tokenizer, const ModelFacts& model, int threads,
                                 bool may_write);

}  // namespace shardfit
