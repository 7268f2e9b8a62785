// Where each group lies in a rank's arrays, and what the parts of zero/ share. Of a packed group, ranges count words.
#pragma once

#include <vector>

#include "comm/teams.h"
#include "device/memory.h"
#include "device/mover.h"
#include "shard/groups.h"
#include "shard/placement.h"

namespace shardfit {

class Sharding {
 public:
  Sharding(std::vector<Group> groups, const Placement& placement, int rank)
      : groups_(std::move(groups)), placement_(placement), shard_(rank % placement.shards()) {
    int64_t start = 0;
    for (const Group& group : groups_) {
      starts_.push_back(start);
      start += group.stored();
    }
  }

  const std::vector<Group>& groups() const { return groups_; }
  int group_count() const { return static_cast<int>(groups_.size()); }
  const Placement& placement() const { return placement_; }

  // The elements that this rank updates, counted within the group.
  Range owned(int group) const {
    const int64_t size = groups_[group].stored() / placement_.shards();
    return {shard_ * size, (shard_ + 1) * size};
  }

  // The group in an array of whole groups.
  Range whole(int group) const { return {starts_[group], starts_[group] + groups_[group].stored()}; }

  // The owned elements in an array of whole groups, or of shards.
  Range owned_in(bool whole_groups, int group) const {
    if (whole_groups) return owned(group).shifted(starts_[group]);
    return Range{0, owned(group).size()}.shifted(starts_[group] / placement_.shards());
  }

 private:
  std::vector<Group> groups_;
  Placement placement_;
  int shard_;
  std::vector<int64_t> starts_;
};

// What a rank works with. All of it outlives the objects that are given it.
struct RankContext {
  const Sharding& sharding;
  const Memory& memory;
  Streams& streams;
  Mover& mover;
  Collectives& collectives;  // Among all ranks of the job.
  const Teams& teams;
};

}  // namespace shardfit
