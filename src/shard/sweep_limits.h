// The size of a sweep, which dealing keeps within and the buffers are made for.
#pragma once

#include <cstdint>

namespace shardfit {

// What one rank's buffers hold. Any single row must fit each limit.
struct SweepLimits {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t rows = 0;
  int64_t pass_tokens = 0;  // At most `tokens`.
};

}  // namespace shardfit
