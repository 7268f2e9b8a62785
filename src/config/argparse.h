// What the peers' argument parsers take beyond whole keys.
#pragma once

#include <string>
#include <vector>

#include "config/keys.h"
#include "config/problems.h"

namespace shardfit::config {

// The keys that start with `name`. Older spellings count only where no current one does.
std::vector<std::string> keys_starting_with(std::string name, const KeyTable& keys);

// Writes out each flag that is the start of one key only, with a note, and puts the FILE of `--config FILE` first.
std::vector<std::string> spell_out(std::vector<std::string> arguments, const KeyTable& keys, Problems& problems);

}  // namespace shardfit::config
