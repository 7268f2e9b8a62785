// What to say of a key that a command does not have.
#pragma once

#include <string>

#include "config/keys.h"

namespace shardfit::config {

// One or more sentences, each after a space.
std::string hint_for_unknown(const std::string& name, const KeyTable& keys);

}  // namespace shardfit::config
