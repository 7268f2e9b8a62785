#include "zero/weights.h"

#include "ops/packed.h"
#include "shard/formats.h"
#include "zero/unpacking.h"

namespace shardfit {

Weights Weights::trained(const RankContext& context) {
  return {context, "masters", DType::kFloat32, "weight_ring", context.sharding.placement().compute};
}

Weights Weights::frozen(const RankContext& context) {
  const Placement& placement = context.sharding.placement();
  return {context, "frozen", placement.frozen, "frozen_ring", placement.frozen_gathered()};
}

Weights::Weights(const RankContext& context, std::string_view masters, DType type, std::string_view ring,
                 DType gathered)
    : context_(context),
      shared_(context.memory.is_shared(masters)),
      masters_(context.memory.array(masters, type)),
      replica_(context.memory.array("replica", context.sharding.placement().compute)),
      gathered_type_(scalar_type(gathered)),
      ring_(context.memory.buffer(ring, gathered_type_)),
      unpacked_{context.memory.buffer("unpacked", replica_.type()), {}},
      published_(context.sharding.group_count()) {
  if (unpacked_.tensor.numel() > 0) ops::upload_codes(unpacked_.tensor.device());
}

Range Weights::owned_masters(int group) const { return context_.sharding.owned_in(whole_masters(), group); }

Tensor Weights::rounded_share(int group) const {
  const Range range = context_.sharding.whole(group);
  if (!context_.sharding.placement().has_replica() || !replica_.holds(Tier::kDevice, range)) return {};
  return slice(replica_.view(Tier::kDevice, range), context_.sharding.owned(group));
}

Event Weights::gather_from_masters(int group, const Tensor& whole, const Event& after, int64_t skipped) {
  const Range owned = context_.sharding.owned(group);
  const Range rest{skipped, owned.size()};
  Event own = after + context_.mover.fetch(slice(whole, rest.shifted(owned.begin)), masters_,
                                           rest.shifted(owned_masters(group).begin), after);
  if (context_.sharding.placement().shards() == 1) return own;
  return context_.streams.exchange.run({Phase::kWaitingForRanks, "all-gather"}, own,
                                       [this, whole] { context_.teams.shard_group().all_gather(whole); });
}

void Weights::publish(int group, const Event& written, int64_t rounded) {
  SHARDFIT_ASSERT(gathered_.empty());
  const Placement& placement = context_.sharding.placement();
  const Range range = context_.sharding.whole(group);
  if (!kept_whole() || (placement.shards() == 1 && !placement.has_replica())) {
    published_[group] = written;
  } else if (whole_copy().holds(Tier::kDevice, range)) {
    published_[group] = gather_from_masters(group, whole_copy().view(Tier::kDevice, range), written, rounded);
  } else {
    Lease& slot = ring_.next();
    const Tensor whole = slot.tensor.narrow(0, 0, range.size());
    const Event gathered = gather_from_masters(group, whole, written + slot.ready);
    published_[group] = slot.ready = context_.mover.store(whole_copy(), range, whole, gathered);
  }
}

void Weights::expect(const std::vector<int>& groups) {
  expected_.insert(expected_.end(), groups.begin(), groups.end());
  prefetch();
}

std::optional<Lease> Weights::resident(int group) const {
  const Range range = context_.sharding.whole(group);
  if (!kept_whole() || whole_copy().type() != gathered_type_ || !whole_copy().holds(Tier::kDevice, range)) {
    return std::nullopt;
  }
  return Lease{whole_copy().view(Tier::kDevice, range), published_[group]};
}

Event Weights::gather(int group, const Tensor& whole, const Event& after) {
  const Event ready = published_[group] + after;
  return kept_whole() ? context_.mover.fetch(whole, whole_copy(), context_.sharding.whole(group), ready)
                      : gather_from_masters(group, whole, ready);
}

void Weights::prefetch() {
  for (; !expected_.empty() && std::ssize(gathered_) < kRingSlots; expected_.pop_front()) {
    const int group = expected_.front();
    if (const std::optional<Lease> in_place = resident(group)) {
      gathered_.push_back({group, *in_place, nullptr});
      continue;
    }
    Lease& slot = ring_.next();
    const Tensor whole = slot.tensor.narrow(0, 0, context_.sharding.whole(group).size());
    gathered_.push_back({group, {whole, gather(group, whole, slot.ready)}, &slot});
  }
}

Lease Weights::acquire(int group) {
  SHARDFIT_ASSERT(!gathered_.empty() && gathered_.front().group == group);
  const Lease& stored = gathered_.front().lease;
  const Group& source = context_.sharding.groups()[group];
  const DType compute = context_.sharding.placement().compute;
  if (source.words == 0) return stored;
  if (lies_as(source, compute)) return {view_group(stored.tensor, source, compute), stored.ready};
  const Tensor whole = unpacked_.tensor.narrow(0, 0, source.elements);
  unpacked_.ready = context_.streams.compute.run(
      stored.ready + unpacked_.ready, [whole, words = stored.tensor, &source] { unpack_group(whole, words, source); });
  return {whole, unpacked_.ready};
}

void Weights::release(const Event& last_use) {
  const Gathered& held = gathered_.front();
  if (context_.sharding.groups()[held.group].words > 0) unpacked_.ready += last_use;
  if (held.slot != nullptr) held.slot->ready = held.lease.ready + unpacked_.ready + last_use;
  gathered_.pop_front();
  prefetch();
}

}  // namespace shardfit
