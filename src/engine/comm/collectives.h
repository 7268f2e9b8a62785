// Collectives on flat, contiguous device tensors, in place. Each tensor is one equal shard for each rank, in rank
// order.
//
// All ranks make the same calls in the same order, from one stream. Like a kernel, a call is ordered on that stream,
// and only its event says that it is done.
#pragma once

#include <memory>
#include <vector>

#include "device/tensor.h"
#include "device/tiered_array.h"

namespace shardfit {

// Some of a job's ranks: `size` of them, `stride` apart.
struct Team {
  int first = 0;
  int stride = 1;
  int size = 1;

  int member(int place) const { return first + place * stride; }
  int place_of(int rank) const { return (rank - first) / stride; }
};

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

  // Fills the other ranks' shards with theirs. Of memory from share_memory() all give the same bytes, so the call only
  // waits for all to make it.
  virtual void all_gather(const Tensor& whole) = 0;

  // Makes this rank's shard the sum over all ranks, in fp32, and leaves the rest undefined.
  // `scratch` is the buffer "received_shard", where the plan has one.
  virtual void reduce_scatter(const Tensor& whole, const Tensor& scratch) = 0;

  // Makes `whole` the sum over all ranks, in fp32, with the same bits on each.
  virtual void all_reduce(const Tensor& whole, const Tensor& scratch) {
    reduce_scatter(whole, scratch);
    all_gather(whole);
  }

  // The two that follow set a job up. All of its ranks call them together, on the main thread.

  // Collectives among this rank's team, with ranks counted within it. The teams are disjoint and of one size, which is
  // 2 or more. Only for the collectives of the whole job, which outlive the result.
  virtual std::unique_ptr<Collectives> split(const Team& team) = 0;

  // Zeroed bytes of the device tier that are the same memory on all these ranks. Undefined, on every rank of the job,
  // unless each team can have that. `own` are the bytes that count as this rank's; those of all ranks cover the whole.
  // At most one call. Throws DoesNotFit.
  virtual Tensor share_memory(Bytes /*size*/, const std::vector<Range>& /*own*/) { return {}; }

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
  std::unique_ptr<Collectives> split(const Team& /*team*/) override { return std::make_unique<NoCollectives>(); }
};

}  // namespace shardfit
