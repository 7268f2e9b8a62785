// LLaMA-Factory's `tokenized_path`: a job's rows as tokens, in a folder that the datasets library loads.
#pragma once

#include <optional>

#include "config/job.h"
#include "dataset/dataset.h"

namespace shardfit {

// If the folder has rows and the job's data sets are not at hand to compare, those rows become its data. Returns the
// settings that the job had then. Throws UserError.
std::optional<DataSettings> adopt_saved_tokens(Job& job);

// `asked` is what that returned, and `data` what the job has now. Throws UserError if shardfit wrote the folder with
// another vocabulary or other settings.
void check_adopted_tokens(DataSettings asked, const DataSettings& data, const Tokenizer& tokenizer);

// load_dataset() for the job's own data sets. Writes the folder if it is missing or empty and `may_write` is set.
// Throws UserError if it is known to be stale, and RunError. In doubt, the folder's rows become the job's data.
Dataset load_beside_saved_tokens(Job& job, const Tokenizer& tokenizer, const ModelFacts& model, int threads,
                                 bool may_write);

}  // namespace shardfit
