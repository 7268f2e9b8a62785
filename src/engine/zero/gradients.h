// The gradients of a step: summed over passes in fp32, over ranks, and into this rank's stored share.
//
// Each sweep's sum is reduced within the shard group, or in stages 0 and 1 only the last. The replicas then all-reduce
// the step's sum of their shard in fp32. Only rounding to nearest follows that, so they store the same bits.
//
// All ranks make the same calls in the same order, because finishing a group may be a collective.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "zero/ring.h"
#include "zero/sharding.h"
#include "zero/shared_sums.h"

namespace shardfit {

class Gradients {
 public:
  // The squares of the finished, owned gradients are added to `device_squares` or `host_squares` (fp64 [1]), by where
  // they are stored.
  Gradients(const RankContext& context, Tensor device_squares, Tensor host_squares, std::uint64_t seed);

  const TieredArray& stored() const { return stored_; }
  Range owned_range(int group) const;

  // Forgets the last step's gradients. The caller orders this step's backward after the update that reads them.
  // The random rounding depends on `step` and on no earlier one, so a resumed run repeats it.
  void start_step(int64_t step);

  // Says that stored() already holds a part of this step's sum for the group, which the caller has put there.
  void continue_sum(int group) { progress_[group] = Progress::kPartial; }

  struct Open {
    Lease lease;
    bool blank;  // It holds no sum yet, and no zeros either: all of it is to be written.
  };

  // A flat fp32 group for the compute stream to add to, once its lease is ready. One is open at a time.
  Open open(int group);

  // Takes what was added. `last` says that this step will add no more to the group; it is then reduced and complete.
  void close(int group, const Event& added, bool last);

  // Completes the groups that were not closed as `last`. One that the step never opened gets a gradient of zeros.
  void finish_step();

 private:
  enum class Progress { kUnopened, kPartial, kComplete };

  struct Deposit {
    Range range;  // In the stored array.
    Tensor source;
    bool replace;
    bool measure;

    Deposit part(Range within) const { return {within, slice(source, within.shifted(-range.begin)), replace, measure}; }
  };

  // These return the event after which the open group may be reused.
  Event close_whole(int group, const Deposit& owned, const Event& added);
  Event close_sharded(int group, const Deposit& owned, const Event& added);
  Event reduce_and_deposit(int group, const Deposit& owned, const Event& after);
  Event deposit(int group, const Deposit& deposit, const Event& after);
  Event deposit_on_host(int group, Deposit chunk, const Event& after, const Event& earlier, std::uint64_t seed);
  Event deposit_narrowed(int group, const Deposit& chunk, const Event& after, const Event& earlier, std::uint64_t seed);

  Event reduce_in_shard_group(const Event& after);
  Event reduce_over_replicas(const Tensor& owned, const Event& after);
  static void combine(const Tensor& stored, const Deposit& part, const Tensor& squares, std::uint64_t seed);

  RankContext context_;
  TieredArray stored_;
  Ring ring_;
  Ring chunks_;  // Offloaded bf16 gradients pass through it.
  Tensor received_;
  std::optional<SharedSums> shared_;
  Tensor device_squares_;
  Tensor host_squares_;
  std::uint64_t rounding_key_;
  std::uint64_t rounding_seed_ = 0;  // Counts the deposits of a step.
  std::vector<Progress> progress_;   // For each group, in this step.
  std::vector<Event> settled_;       // For each group: what was deposited has arrived.
  Tensor open_;
  Lease* open_slot_ = nullptr;
};

}  // namespace shardfit
