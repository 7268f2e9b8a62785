// The disk tier of one rank.
#pragma once

#include "base/files.h"

namespace shardfit {

// A zeroed file with all its space claimed. It loses its name at once, so it is gone however the process ends.
// It bypasses the page cache where the file system allows: offsets, sizes and addresses must be multiples of 4096.
// Throws RunError.
File create_offload_file(const Path& folder, Bytes size);

}  // namespace shardfit
