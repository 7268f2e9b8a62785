// Models that ModelScope's client has downloaded. Its cache is only ever read.
#pragma once

#include <optional>
#include <string>

#include "hub/locate.h"

namespace shardfit {

// The folder of `id` if it has config.json and, where the request wants them, all the weights. The caller has validated
// the id and the revision.
std::optional<Path> find_in_modelscope(const std::string& id, const ModelRequest& request);

}  // namespace shardfit
