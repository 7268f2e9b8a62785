// Collectives on flat, contiguous device tensors, in place. Each tensor is one equal shard for each rank, in rank
// order.
//
// All ranks make the same calls in the same order, from one stream. Like a kernel, a call is ordered on that stream,
// and only its event says that it is done.
#pragma once

#include "device/tensor.h"

namespace shardfit {

class Collectives {
 public:
  Collectives(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Collectives() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  Tensor shard(const Tensor& whole, int rank) const {
    const int64_t elements = whole.numel() / size_;
    return whole.narrow(0, rank * elements, elements);
  }

  // Fills the other ranks' shards with theirs.
  virtual void all_gather(const Tensor& whole) = 0;

  // Makes this rank's shard the sum over all ranks, in fp32, and leaves the rest undefined.
  // `scratch` is the buffer "received_shard", where the plan has one.
  virtual void reduce_scatter(const Tensor& whole, const Tensor& scratch) = 0;

 private:
  int rank_;
  int size_;
};

// One rank has nobody to talk to.
class NoCollectives : public Collectives {
 public:
  NoCollectives() : Collectives(0, 1) {}
  void all_gather(const Tensor& /*whole*/) override {}
  void reduce_scatter(const Tensor& /*whole*/, const Tensor& /*scratch*/) override {}
};

}  // namespace shardfit
