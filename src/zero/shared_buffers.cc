#include "zero/shared_buffers.h"

#include <algorithm>

namespace shardfit {

std::vector<SharedBuffer> share_buffers(const Plan& plan, const Sharding& trained, const Sharding& frozen,
                                        Collectives& shard_group) {
  const Placement& placement = plan.placement;
  if (placement.whole_gradients()) return {};

  std::vector<std::pair<std::string_view, Range>> places;  // All ranges are of bytes.
  std::vector<Range> own;
  int64_t size = 0;

  // Wider weights than the compute type are better gathered: each rank then casts only its own shard.
  const auto add_weights = [&](std::string_view name, const Sharding& sharding, DType type,
                               Spread RankPlacement::*part) {
    const auto offloads = [part](const RankPlan& rank) { return (rank.placement.*part).offloaded(); };
    if (placement.stage < 3 || sharding.group_count() == 0 || size_of(type) > size_of(placement.compute) ||
        std::ranges::any_of(plan.ranks, offloads)) {
      return;
    }
    const auto in_bytes = [&](Range elements) {
      return Range{elements.begin * size_of(type).count, elements.end * size_of(type).count}.shifted(size);
    };
    for (int group = 0; group < sharding.group_count(); ++group) {
      own.push_back(in_bytes(sharding.owned_in(/*whole_groups=*/true, group)));
    }
    size = places.emplace_back(name, in_bytes({0, sharding.whole(sharding.group_count() - 1).end})).second.end;
  };
  add_weights("masters", trained, DType::kFloat32, &RankPlacement::masters);
  add_weights("frozen", frozen, placement.frozen, &RankPlacement::frozen);

  const std::vector<Buffer>& buffers = plan.ranks[0].buffers;  // Every rank's ring has one size.
  if (const auto ring = std::ranges::find(buffers, "gradient_ring", &Buffer::name); ring != buffers.end()) {
    own.push_back(Range{0, ring->size.count}.shifted(size + ring->size.count * shard_group.rank()));
    places.emplace_back(ring->name, own.back());
    size += ring->size.count * shard_group.size();
  }

  const Tensor bytes = shard_group.share_memory({size}, own);
  if (!bytes.defined()) return {};
  std::vector<SharedBuffer> shared;
  shared.reserve(places.size());
  for (const auto& [name, range] : places) shared.push_back({name, slice(bytes, range)});
  return shared;
}

}  // namespace shardfit
