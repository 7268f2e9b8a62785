// Where a model's own settings end generation.
#pragma once

#include <vector>

#include "base/files.h"

namespace shardfit {

// The eos_token_id of the folder's generation_config.json, or else of its config.json. Throws UserError.
std::vector<int32_t> read_stop_ids(const Path& model_folder);

// Those of config.json alone.
std::vector<int32_t> read_config_stop_ids(const Path& model_folder);

}  // namespace shardfit
