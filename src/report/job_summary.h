// A job's resolved settings, in a form that may be shown to anyone.
#pragma once

#include <optional>
#include <string>

#include "base/json.h"
#include "config/job.h"
#include "plan/plan.h"

namespace shardfit {

// "org/name", if the model came from the Hub or lies in the Hub's cache.
std::optional<std::string> hub_id(const ModelSettings& model);

// The Hub's id, or the last part of the path.
std::string base_name(const ModelSettings& model);

// The folder's last part; for a checkpoint or one of ms-swift's versions, also the parts that say whose it is.
std::string folder_name(const Path& folder);
std::string run_name(const OutputSettings& output);

// The job_settings() that apply, between the model and the layout.
Json resolved_settings(const Job& job, const Plan& plan);

}  // namespace shardfit
