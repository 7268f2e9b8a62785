// The keys that ask for a quantised base, in each dialect's words.
#pragma once

#include "config/settings.h"

namespace shardfit::config {

Section quantization_keys(bool is_swift);

// Plain unless the keys switch it on.
Format read_base_format(Settings& settings, bool is_swift);

// The same for a job that trains with `method`, which the key `method_key` sets.
Format read_base_format(Settings& settings, bool is_swift, Method method, std::string_view method_key);

}  // namespace shardfit::config
