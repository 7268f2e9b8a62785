// Where a job's images are, and how large they may be. templates/image_sizes.h applies the limits.
#pragma once

#include <optional>

#include "base/files.h"

namespace shardfit {

// An empty limit is the dialect's default.
struct ImageSettings {
  Path dir;              // Relative paths are looked for here first.
  bool fetches = false;  // Addresses on the web are followed.

  // Of the first resize.
  std::optional<int64_t> max_pixels;
  std::optional<int64_t> min_pixels;

  // Of ms-swift's second resize. A number of tokens wins over one of pixels.
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> min_tokens;
  std::optional<int64_t> max_token_pixels;
  std::optional<int64_t> min_token_pixels;
};

}  // namespace shardfit
