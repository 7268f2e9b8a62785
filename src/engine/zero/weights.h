// The weights of a set of groups: this rank's masters, and whole groups in the compute type for as long as a layer
// needs them. Frozen groups are a set of their own, whose "masters" never change and may be narrower than fp32.
//
// All ranks make the same calls in the same order, because filling a slot may be a collective.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "zero/ring.h"
#include "zero/sharding.h"

namespace shardfit {

// Frozen groups are laid out as in stage 3, which has no replica; below that stage, as if there were one rank.
inline Placement frozen_placement(Placement placement) {
  placement.ranks = placement.frozen_shards();
  placement.replicas = 1;
  placement.stage = 3;
  return placement;
}

class Weights {
 public:
  static Weights trained(const RankContext& context);
  // Its sharding has the placement that frozen_placement() gives. If its groups are packed, all of this is about their
  // words, and only acquire() gives elements.
  static Weights frozen(const RankContext& context);

  const RankContext& context() const { return context_; }

  const TieredArray& masters() const { return masters_; }
  bool whole_masters() const { return shared_ || context_.sharding.placement().whole_masters(); }
  Range owned_masters(int group) const;

  // Says that this rank's masters of the group have new values once `written` fires, and that no rank reads the old
  // ones any more. Where whole groups are kept, this brings every rank's up to date.
  // The first `rounded` elements of rounded_share() are up to date already.
  void publish(int group, const Event& written, int64_t rounded = 0);

  // This rank's share of the group in the 16-bit whole copy, for an update to write. Undefined unless the device has
  // it.
  Tensor rounded_share(int group) const;

  // Announces the groups that will be acquired next, so that each is gathered while the one before it is in use.
  void expect(const std::vector<int>& groups);

  // The next group, flat. One is held at a time.
  Lease acquire(int group);
  void release(const Event& last_use);

  // For a client that holds several groups, in memory of its own. The first gives the flat group if it can be used
  // where it lies. If not, the second fills `whole`, which is flat, of the compute type, and free once `after` fires.
  std::optional<Lease> resident(int group) const;
  Event gather(int group, const Tensor& whole, const Event& after);

 private:
  struct Gathered {
    int group;
    Lease lease;
    Lease* slot;  // Null if the group is used where it lies.
  };

  Weights(const RankContext& context, std::string_view masters, DType type, std::string_view ring, DType gathered);

  bool kept_whole() const { return context_.sharding.placement().stage < 3 || whole_masters(); }
  const TieredArray& whole_copy() const { return context_.sharding.placement().has_replica() ? replica_ : masters_; }
  Event gather_from_masters(int group, const Tensor& whole, const Event& after, int64_t skipped = 0);
  void prefetch();

  RankContext context_;
  bool shared_;  // The masters are whole groups in the shard group's memory. See shared_buffers.h.
  TieredArray masters_;
  TieredArray replica_;
  at::ScalarType gathered_type_;
  Ring ring_;
  Lease unpacked_;                // One slot is enough: the compute stream fills it, between one use and the next.
  std::vector<Event> published_;  // For each group.
  std::deque<int> expected_;
  std::deque<Gathered> gathered_;  // The first is the one that is held, or acquired next.
};

}  // namespace shardfit
