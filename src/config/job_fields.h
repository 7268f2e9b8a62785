// The one list of a Job's fields, and of what each bears on. The token cache's key, a checkpoint's record of its
// settings, the check that a resumed job is the same, the ranks' agreement and the model card all read it.
//
// A field that is added to a struct of job.h which decides what is learned, and not to the list, stops every job.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "config/job.h"

namespace shardfit {

// A field may bear on several.
enum Bearing : unsigned {
  kOnTuning = 1U << 0U,     // What is trained.
  kOnSelection = 1U << 1U,  // Which rows.
  kOnEncoding = 1U << 2U,   // How a row becomes tokens.
  kOnBatch = 1U << 3U,      // The size of a step.
  kOnLength = 1U << 4U,     // The number of steps.
  kOnUpdate = 1U << 5U,     // What a step does.
  kOnPrecision = 1U << 6U,

  // These are not among a checkpoint's settings.
  kOnOrder = 1U << 7U,  // Of the rows in an epoch. A resumed run keeps its checkpoint's.
  kOnCache = 1U << 8U,  // Something else that the token cache holds.
  kOnRanks = 1U << 9U,  // Something else that ranks must do alike.
};

// The values of the fields that bear on any of `bearings`, defaults included, under LLaMA-Factory's names where it has
// one. No token is among them, and of a path they have only the last part. A setting that does not apply is null.
Json job_fields(const Job& job, unsigned bearings);

// What a checkpoint records and a model card shows, for a run on that many ranks.
Json job_settings(const Job& job, int ranks);

// A name of job_fields(), or model_name_or_path, as this job's file would spell it.
std::string key_of(const Job& job, std::string_view name);

// The last part of a path. Also drops what a web address has after its path, where a key may be.
std::string public_name(std::string_view path);
std::vector<std::string> public_names(const std::vector<std::string>& paths);

}  // namespace shardfit
