#include "zero/shared_buffers.h"

#include <algorithm>

#include "base/error.h"
#include "zero/shared_sums.h"

namespace shardfit {

std::vector<SharedBuffer> share_buffers(const std::vector<RankPlacement>& ranks,
                                        const std::vector<BufferRequest>& requests, const Sharding& trained,
                                        const Sharding& frozen, Collectives& shard_group) {
  const Placement& placement = trained.placement();
  if (placement.whole_gradients()) return {};

  std::vector<std::pair<std::string_view, Range>> places;  // All ranges are of bytes.
  std::vector<Range> own;
  int64_t size = 0;

  const auto offloaded = [&ranks](Spread RankPlacement::*part) {
    return std::ranges::any_of(ranks, [part](const RankPlacement& rank) { return (rank.*part).offloaded(); });
  };

  // Wider weights than the compute type are better gathered: each rank then casts only its own shard.
  const auto add_weights = [&](std::string_view name, const Sharding& sharding, DType type, DType gathered,
                               Spread RankPlacement::*part) {
    if (placement.stage < 3 || sharding.group_count() == 0 || size_of(type) > size_of(gathered) || offloaded(part)) {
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
  add_weights("masters", trained, DType::kFloat32, placement.compute, &RankPlacement::masters);
  add_weights("frozen", frozen, placement.frozen, placement.frozen_gathered(), &RankPlacement::frozen);

  // Each rank has a buffer of one size. `all` names them together.
  const auto add_each = [&](std::string_view name, std::string_view all, int64_t each) {
    own.push_back(Range{0, each}.shifted(size + each * shard_group.rank()));
    places.emplace_back(name, own.back());
    size = places.emplace_back(all, Range{0, each * shard_group.size()}.shifted(size)).second.end;
  };
  if (trained.group_count() > 0 && !offloaded(&RankPlacement::gradients)) {
    const auto planned = [&requests](std::string_view name) {
      const auto found = std::ranges::find(requests, name, &BufferRequest::name);
      SHARDFIT_ASSERT(found != requests.end());
      return found->size.count;
    };
    add_each("gradients", "all_gradients", planned("gradients"));
    add_each("gradient_ring", "all_gradient_rings", planned("gradient_ring"));
    add_each("gradient_note", "gradient_notes", sizeof(SharedSums::Note));
  }
  if (size == 0) return {};

  const Tensor bytes = shard_group.share_memory({size}, own);
  if (!bytes.defined()) return {};
  std::vector<SharedBuffer> shared;
  shared.reserve(places.size());
  for (const auto& [name, range] : places) shared.push_back({name, slice(bytes, range)});
  return shared;
}

}  // namespace shardfit
