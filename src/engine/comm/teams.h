// The two teams that a rank is in: its shard group, which is `shards` consecutive ranks, and its replicas, which are
// the ranks that have the same place in each shard group. Either may be the whole job, or the rank alone.
#pragma once

#include <memory>

#include "comm/collectives.h"

namespace shardfit {

class Teams {
 public:
  // A collective. `world` outlives the object.
  Teams(Collectives& world, int shards)
      : shard_group_(join(world, {world.rank() / shards * shards, 1, shards})),
        replicas_(join(world, {world.rank() % shards, shards, world.size() / shards})) {}

  Collectives& shard_group() const { return *shard_group_; }
  Collectives& replicas() const { return *replicas_; }

 private:
  static std::shared_ptr<Collectives> join(Collectives& world, const Team& team) {
    if (team.size == 1) return std::make_shared<NoCollectives>();
    if (team.size == world.size()) return {&world, [](Collectives* /*not_owned*/) {}};
    return world.split(team);
  }

  std::shared_ptr<Collectives> shard_group_;
  std::shared_ptr<Collectives> replicas_;
};

}  // namespace shardfit
