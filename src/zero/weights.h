// The weights: fp32 masters, and whole groups in the compute type for as long as a layer needs them.
//
// All ranks make the same calls in the same order, because filling a slot may be a collective.
#pragma once

#include <deque>
#include <vector>

#include "zero/ring.h"
#include "zero/sharding.h"

namespace shardfit {

class Weights {
 public:
  explicit Weights(const RankContext& context);

  const TieredArray& masters() const { return masters_; }
  Range owned_masters(int group) const;

  // Says that this rank's masters of the group have new values once `written` fires, and that nothing reads the old
  // ones any more. In stages 0 to 2 this brings every rank's whole copy up to date.
  void publish(int group, const Event& written);

  // Announces the groups that will be acquired next, so that each is gathered while the one before it is in use.
  void expect(const std::vector<int>& groups);

  // The next group, flat. One is held at a time.
  Lease acquire(int group);
  void release(const Event& last_use);

 private:
  struct Gathered {
    int group;
    Lease lease;
    Lease* slot;  // Null if the group is used where it lies.
  };

  const TieredArray& whole_copy() const { return context_.sharding.placement().has_replica() ? replica_ : masters_; }
  Event gather_from_masters(int group, const Tensor& whole, const Event& after);
  void prefetch();

  RankContext context_;
  TieredArray masters_;
  TieredArray replica_;
  Ring ring_;
  std::vector<Event> published_;  // For each group.
  std::deque<int> expected_;
  std::deque<Gathered> gathered_;  // The first is the one that is held, or acquired next.
};

}  // namespace shardfit
