// Builds a Json object in linear time. Adding keys one by one takes the square of their number.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

namespace shardfit {

// As in Python, a repeated key keeps its first place and takes its last value.
Json object_of(std::vector<std::pair<std::string, Json>> members);

}  // namespace shardfit
