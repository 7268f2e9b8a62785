// Token files kept between runs, and shared by the processes of a node.
//
// An entry is written as KEY.partial, under a lock on that file, and renamed to KEY.tokens when whole. Nothing is ever
// changed in place, so an entry can be replaced or evicted while other processes have it mapped.
#pragma once

#include <functional>

#include "dataset/dataset.h"
#include "dataset/digest.h"
#include "dataset/spool.h"

namespace shardfit {

// Writes a whole token file, with any scratch files in the folder. Returns whether it may be kept.
using TokenWriter = std::function<bool(Spool& file, const Path& scratch_folder)>;

// Maps the entry, after writing it if it is missing or damaged, or if `rewrite` is set and no other process has just
// done so. On a full disk, removes the other entries and writes again. Where the cache cannot be written, uses a
// temporary file, and adds a warning.
Dataset map_cached_tokens(const Digest& key, bool rewrite, const TokenWriter& write);

Dataset map_temporary_tokens(const TokenWriter& write);

}  // namespace shardfit
