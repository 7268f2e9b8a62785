// For a loss that is worked out on the host. Brings what the head gives for each target, on all ranks, to every rank's
// host, and takes the gradients of this rank's back to its device.
//
// A deal's target i lies in row i + `shift` of both matrices.
#pragma once

#include "objectives/deal.h"
#include "zero/sharding.h"

namespace shardfit {

class HostOutputs {
 public:
  HostOutputs(const RankContext& rank, int64_t width);

  // A collective. `own` is [the sweep's targets, width], as the compute stream leaves it.
  void gather(const Deal& deal, int64_t sweep, const Tensor& own, int64_t shift = 0);

  // Returns when `task` has run on the host's threads, after all the copies that were queued before it.
  void compute(const std::function<void()>& task);

  Event upload_gradients(const Deal& deal, int64_t sweep, const Tensor& own, int64_t shift = 0);

  // [targets, width], fp32.
  Tensor values(int64_t targets) const { return matrix_at(values_, 0, targets, width_); }
  Tensor gradients(int64_t targets) const { return matrix_at(gradients_, 0, targets, width_); }

 private:
  const RankContext& rank_;
  int64_t width_;
  Tensor gathered_;  // [ranks x most targets x width], on the device.
  Event gathered_free_;
  Tensor values_;
  Tensor gradients_;
};

}  // namespace shardfit
