// The size of a sweep, which dealing keeps within and the buffers are made for.
#pragma once

#include "base/units.h"

namespace shardfit {

// What one rank's buffers hold. Any single row must fit each limit.
struct SweepLimits {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t rows = 0;
  int64_t pass_tokens = 0;  // At most `tokens`.
  // If positive, all that treats each token alone takes this many of a pass at a time. Less than `pass_tokens`.
  int64_t tile_tokens = 0;
  int64_t patches = 0;        // Of all images. 0 without a vision tower.
  int64_t largest_image = 0;  // Patches.

  int64_t tile() const { return tile_tokens > 0 ? tile_tokens : pass_tokens; }
  // Attention needs whole rows, so it is cut by heads instead: into pieces of at least a tile's size.
  int64_t kv_heads_at_once(int64_t kv_heads) const { return ceil_div(kv_heads * tile(), pass_tokens); }
};

}  // namespace shardfit
