// What a model of a type that no family reads would need.
#pragma once

#include <string>
#include <vector>

#include "arch/config_file.h"

namespace shardfit {

// Each completes "shardfit lacks", as the keys of `config` show. Empty if they show nothing unusual.
std::vector<std::string> missing_parts(const ConfigFile& config);

}  // namespace shardfit
