#include "zero/gradients.h"

#include "base/error.h"
#include "base/random.h"
#include "ops/ops.h"

namespace shardfit {
namespace {

constexpr Activity kAdding{Phase::kUpdate, "add gradient"};
constexpr Activity kReducing{Phase::kWaitingForRanks, "reduce-scatter"};

}  // namespace

Gradients::Gradients(const RankContext& context, Tensor device_squares, Tensor host_squares, std::uint64_t seed)
    : context_(context),
      stored_(context.memory.array("gradients", context.sharding.placement().gradient)),
      ring_(context.memory.buffer("gradient_ring", at::kFloat)),
      chunks_(context.memory.buffer("gradient_chunks", stored_.type())),
      received_(context.memory.buffer("received_shard", at::kFloat)),
      device_squares_(std::move(device_squares)),
      host_squares_(std::move(host_squares)),
      rounding_key_(random_bits(random_key(static_cast<int64_t>(seed), "rounding"), context.collectives.rank())),
      progress_(context.sharding.group_count()),
      settled_(context.sharding.group_count()) {
  if (SharedSums::possible(context.memory))
    shared_.emplace(context.memory, stored_.type(), context.teams.shard_group());
}

Range Gradients::owned_range(int group) const {
  return context_.sharding.owned_in(context_.sharding.placement().whole_gradients(), group);
}

void Gradients::start_step(int64_t step) {
  progress_.assign(progress_.size(), Progress::kUnopened);
  rounding_seed_ = random_bits(rounding_key_, step);
}

Gradients::Open Gradients::open(int group) {
  SHARDFIT_ASSERT(progress_[group] != Progress::kComplete);
  const Range range = context_.sharding.whole(group);
  const bool in_place = context_.sharding.placement().whole_gradients() && stored_.type() == at::kFloat &&
                        stored_.holds(Tier::kDevice, range);
  open_slot_ = in_place ? nullptr : &ring_.next();
  open_ = in_place ? stored_.view(Tier::kDevice, range) : open_slot_->tensor.narrow(0, 0, range.size());
  return {{open_, in_place ? settled_[group] : open_slot_->ready},
          !in_place || progress_[group] == Progress::kUnopened};
}

void Gradients::close(int group, const Event& added, bool last) {
  const Sharding& sharding = context_.sharding;
  const Deposit owned{owned_range(group), slice(open_, sharding.owned(group)),
                      /*replace=*/progress_[group] == Progress::kUnopened,
                      /*measure=*/last};
  progress_[group] = last ? Progress::kComplete : Progress::kPartial;

  if (open_slot_ == nullptr) {
    if (!last) return;
    settled_[group] = context_.streams.exchange.run(
        {Phase::kUpdate, "gradient norm"}, reduce_over_replicas(owned.source, reduce_in_shard_group(added)),
        [this, sum = owned.source] { ops::add_squares(device_squares_, sum); });
  } else if (sharding.placement().ranks == 1) {
    open_slot_->ready = deposit(group, owned, added);
  } else if (sharding.placement().whole_gradients()) {
    open_slot_->ready = close_whole(group, owned, added);
  } else {
    open_slot_->ready = close_sharded(group, owned, added);
  }
}

void Gradients::finish_step() {
  // No backward has waited for the update of a group that was not opened, and that update reads its last gradient.
  const Event queued = context_.streams.everything();
  for (int group = 0; group < std::ssize(progress_); ++group) {
    if (progress_[group] == Progress::kComplete) continue;
    const Open rest = open(group);
    const Event added = context_.streams.compute.run(kAdding, queued + rest.lease.ready, [rest] {
      if (rest.blank) rest.lease.tensor.zero_();
    });
    close(group, added, /*last=*/true);
  }
}

// Stages 0 and 1 keep this rank's own sum whole, and reduce it once a step.
Event Gradients::close_whole(int group, const Deposit& owned, const Event& added) {
  const bool first = owned.replace;
  const bool last = owned.measure;
  const Range whole = context_.sharding.whole(group);
  Event summed = added;
  if (!first || !last) summed = deposit(group, {whole, open_, first, /*measure=*/false}, added);
  if (!last) return summed;
  if (!first) summed = context_.mover.fetch(open_, stored_, whole, summed + settled_[group]);
  summed = reduce_over_replicas(owned.source, reduce_in_shard_group(summed));
  return deposit(group, {owned.range, owned.source, /*replace=*/true, /*measure=*/true}, summed);
}

Event Gradients::close_sharded(int group, const Deposit& owned, const Event& added) {
  const bool last = owned.measure;
  if (!last || context_.teams.replicas().size() == 1) return reduce_and_deposit(group, owned, added);

  Event summed = reduce_in_shard_group(added);
  if (!owned.replace) {
    // The earlier sweeps' sum is brought to where another rank's shard lay.
    const Collectives& shard_group = context_.teams.shard_group();
    const Tensor earlier = shard_group.shard(open_, shard_group.rank() == 0 ? 1 : 0);
    summed = context_.streams.exchange.run(
        kAdding, context_.mover.fetch(earlier, stored_, owned.range, summed + settled_[group]),
        [sum = owned.source, earlier] { ops::accumulate(sum, earlier, /*seed=*/0, /*first_index=*/0); });
  }
  summed = reduce_over_replicas(owned.source, summed);
  return deposit(group, {owned.range, owned.source, /*replace=*/true, /*measure=*/true}, summed);
}

Event Gradients::reduce_in_shard_group(const Event& after) {
  Collectives& ranks = context_.teams.shard_group();
  if (ranks.size() == 1) return after;
  return context_.streams.exchange.run(kReducing, after,
                                       [this, &ranks, whole = open_] { ranks.reduce_scatter(whole, received_); });
}

Event Gradients::reduce_over_replicas(const Tensor& owned, const Event& after) {
  Collectives& ranks = context_.teams.replicas();
  if (ranks.size() == 1) return after;
  return context_.streams.exchange.run({Phase::kWaitingForRanks, "all-reduce"}, after,
                                       [this, &ranks, owned] { ranks.all_reduce(owned, received_); });
}

Event Gradients::reduce_and_deposit(int group, const Deposit& owned, const Event& after) {
  if (!shared_) return deposit(group, owned, reduce_in_shard_group(after));
  const SharedSums::Request request{open_, owned.range, owned.replace, ++rounding_seed_,
                                    owned.measure ? device_squares_ : Tensor()};
  return settled_[group] = context_.streams.exchange.run(kReducing, after + settled_[group],
                                                         [&sums = *shared_, request] { sums.reduce(request); });
}

Event Gradients::deposit(int group, const Deposit& deposit, const Event& after) {
  const std::uint64_t seed = ++rounding_seed_;
  const Event earlier = settled_[group];

  Event source_read = after;
  if (const Range resident = overlap(deposit.range, stored_.range_of(Tier::kDevice)); resident.size() > 0) {
    source_read = context_.streams.exchange.run(kAdding, after + earlier, [this, part = deposit.part(resident), seed] {
      combine(stored_.view(Tier::kDevice, part.range), part, device_squares_, seed);
    });
    settled_[group] += source_read;
  }

  const Range offloaded = overlap(deposit.range, {stored_.range_of(Tier::kHost).begin, stored_.size()});
  for (const Range chunk : chunks_of(offloaded, context_.mover.loan_elements())) {
    source_read += stored_.type() == at::kFloat ? deposit_on_host(group, deposit.part(chunk), after, earlier, seed)
                                                : deposit_narrowed(group, deposit.part(chunk), after, earlier, seed);
  }
  return source_read;
}

// fp32 crosses the link once, and the host adds it.
Event Gradients::deposit_on_host(int group, Deposit chunk, const Event& after, const Event& earlier,
                                 std::uint64_t seed) {
  Mover& mover = context_.mover;
  const Mover::Loan stored =
      mover.borrow(stored_, chunk.range, chunk.replace ? Mover::Access::kWrite : Mover::Access::kReadWrite, earlier);
  const Mover::Loan landing = chunk.replace ? stored : mover.scratch(at::kFloat, chunk.range.size());
  Event landed = mover.download(landing.tensor, chunk.source, after + landing.ready);
  chunk.source = landing.tensor;
  const Event combined = context_.streams.host.run(
      kAdding, landed + stored.ready,
      [this, into = stored.tensor, chunk, seed] { combine(into, chunk, host_squares_, seed); });
  if (!chunk.replace) mover.give_back(landing, combined);
  settled_[group] += mover.give_back(stored, combined);
  return landed;
}

// bf16 crosses the link as bf16. An earlier sum goes up to the device, so that the new term is not rounded before it is
// added, and the bits are those of a gradient that the device stores. The adding is on the download's own stream, since
// it waits for the link, and collectives should not.
Event Gradients::deposit_narrowed(int group, const Deposit& chunk, const Event& after, const Event& earlier,
                                  std::uint64_t seed) {
  Mover& mover = context_.mover;
  Lease& slot = chunks_.next();
  const Tensor sum = slot.tensor.narrow(0, 0, chunk.range.size());
  const Event ready = chunk.replace ? slot.ready : mover.fetch(sum, stored_, chunk.range, slot.ready + earlier);
  Event combined = context_.streams.download.run(kAdding, after + ready, [sum, chunk, seed] {
    combine(sum, {chunk.range, chunk.source, chunk.replace, /*measure=*/false}, {}, seed);
  });

  const Mover::Loan stored = mover.borrow(stored_, chunk.range, Mover::Access::kWrite, earlier);
  Event landed = slot.ready = mover.download(stored.tensor, sum, combined + stored.ready);
  if (chunk.measure) {
    landed = context_.streams.host.run({Phase::kUpdate, "gradient norm"}, landed,
                                       [this, values = stored.tensor] { ops::add_squares(host_squares_, values); });
  }
  settled_[group] += mover.give_back(stored, landed);
  return combined;
}

void Gradients::combine(const Tensor& stored, const Deposit& part, const Tensor& squares, std::uint64_t seed) {
  if (!part.replace) {
    ops::accumulate(stored, part.source, seed, part.range.begin);
  } else if (stored.const_data_ptr() != part.source.const_data_ptr()) {
    ops::convert(stored, part.source);
  }
  if (part.measure) ops::add_squares(squares, stored);
}

}  // namespace shardfit
