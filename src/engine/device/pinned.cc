#include "device/pinned.h"

#include <algorithm>

#include "base/error.h"

namespace shardfit {

void copy_pinned(const Tensor& to, const Tensor& from) {
  SHARDFIT_ASSERT(to.scalar_type() == from.scalar_type() && to.numel() == from.numel());
  SHARDFIT_ASSERT(to.is_contiguous() && from.is_contiguous());
  const int64_t first = (to.is_cpu() ? to : from).storage_offset();
  const int64_t piece = kPinnedPiece.count / to.element_size();
  for (int64_t done = 0; done < to.numel();) {
    const int64_t count = std::min(to.numel() - done, piece - (first + done) % piece);
    to.view(-1).narrow(0, done, count).copy_(from.view(-1).narrow(0, done, count), /*non_blocking=*/true);
    done += count;
  }
}

}  // namespace shardfit
