// Lets `plan` go on without data sets that are elsewhere.
#pragma once

#include <string>
#include <vector>

#include "templates/chat_format.h"

namespace shardfit {

// Those of the job's data sets that are hub ids, or that name no file here. If there are any, the others are read
// through, so that a broken one is not passed over with them. Throws UserError.
std::vector<std::string> find_absent_datasets(const DataSettings& settings, const ModelFacts& model);

}  // namespace shardfit
