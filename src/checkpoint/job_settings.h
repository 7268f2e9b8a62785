// The values that a job acts on, defaults included, under LLaMA-Factory's names where it has one. A checkpoint holds
// them, and the model card shows them. They come from the Job's fields and never from the keys as given, so no token
// can be among them, and of a path they have only the last part. A setting that does not apply is null.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "config/job.h"

namespace shardfit {

Json tuning_settings(const Job& job);     // What is trained, and to what end.
Json selection_settings(const Job& job);  // Which rows.
Json encoding_settings(const Job& job);   // How a row becomes tokens.
Json length_settings(const Job& job);     // For how many steps.
Json update_settings(const Job& job);     // What a step does.

// All of these, the batch and the precision.
Json job_settings(const Job& job, int ranks);

// Also drops what a web address has after its path, where a key may be.
std::string public_name(std::string_view path);
std::vector<std::string> public_names(const std::vector<std::string>& paths);

}  // namespace shardfit
