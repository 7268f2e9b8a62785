#include "zero/gradients.h"

#include "base/random.h"
#include "ops/ops.h"

namespace shardfit {
namespace {

constexpr Activity kAdding{Phase::kUpdate, "add gradient"};

}  // namespace

Gradients::Gradients(const RankContext& context, Tensor device_squares, Tensor host_squares, std::uint64_t seed)
    : context_(context),
      stored_(context.memory.array("gradients", context.sharding.placement().gradient)),
      ring_(context.memory.buffer("gradient_ring", at::kFloat)),
      received_(context.memory.buffer("received_shard", at::kFloat)),
      device_squares_(std::move(device_squares)),
      host_squares_(std::move(host_squares)),
      rounding_key_(random_bits(random_key(static_cast<int64_t>(seed), "rounding"), context.collectives.rank())),
      started_(context.sharding.group_count()),
      settled_(context.sharding.group_count()) {}

Range Gradients::owned_range(int group) const {
  return context_.sharding.owned_in(context_.sharding.placement().whole_gradients(), group);
}

void Gradients::start_step(int64_t step) {
  started_.assign(started_.size(), false);
  rounding_seed_ = random_bits(rounding_key_, step);
}

Gradients::Open Gradients::open(int group) {
  const Range range = context_.sharding.whole(group);
  const bool in_place = context_.sharding.placement().whole_gradients() && stored_.type() == at::kFloat &&
                        stored_.holds(Tier::kDevice, range);
  open_slot_ = in_place ? nullptr : &ring_.next();
  open_ = in_place ? stored_.view(Tier::kDevice, range) : open_slot_->tensor.narrow(0, 0, range.size());
  return {{open_, in_place ? settled_[group] : open_slot_->ready}, !in_place || !started_[group]};
}

void Gradients::close(int group, const Event& added, bool last) {
  const Sharding& sharding = context_.sharding;
  const bool first = !started_[group];
  started_[group] = true;
  const Tensor owned = slice(open_, sharding.owned(group));

  if (open_slot_ == nullptr) {
    if (!last) return;
    settled_[group] = context_.streams.exchange.run({Phase::kUpdate, "gradient norm"}, reduce(open_, added),
                                                    [this, owned] { ops::add_squares(device_squares_, owned); });
  } else if (!sharding.placement().whole_gradients() || sharding.placement().ranks == 1) {
    open_slot_->ready = deposit(group, {owned_range(group), owned, first, last}, reduce(open_, added));
  } else {
    // Stages 0 and 1 keep this rank's own sum whole, and reduce it once a step.
    const Range whole = sharding.whole(group);
    Event summed = added;
    if (!first || !last) summed = deposit(group, {whole, open_, first, /*measure=*/false}, added);
    if (!first && last) summed = context_.mover.fetch(open_, stored_, whole, summed + settled_[group]);
    if (last) {
      summed = deposit(group, {owned_range(group), owned, /*replace=*/true, /*measure=*/true}, reduce(open_, summed));
    }
    open_slot_->ready = summed;
  }
}

Event Gradients::reduce(const Tensor& whole, const Event& after) {
  if (context_.collectives.size() == 1) return after;
  return context_.streams.exchange.run({Phase::kWaitingForRanks, "reduce-scatter"}, after, [this, whole] {
    context_.collectives.reduce_scatter(whole, received_);
    if (context_.sharding.placement().stage == 0) context_.collectives.all_gather(whole);
  });
}

// Returns the event after which the source may be reused.
Event Gradients::deposit(int group, const Deposit& deposit, const Event& after) {
  Mover& mover = context_.mover;
  const std::uint64_t seed = ++rounding_seed_;
  const Event earlier = settled_[group];
  const auto part_of = [&](Range range) {
    return Deposit{range, slice(deposit.source, range.shifted(-deposit.range.begin)), deposit.replace, deposit.measure};
  };

  Event source_read = after;
  if (const Range resident = overlap(deposit.range, stored_.range_of(Tier::kDevice)); resident.size() > 0) {
    source_read = context_.streams.exchange.run(kAdding, after + earlier, [this, part = part_of(resident), seed] {
      combine(stored_.view(Tier::kDevice, part.range), part, device_squares_, seed);
    });
    settled_[group] += source_read;
  }

  const Range offloaded = overlap(deposit.range, {stored_.range_of(Tier::kHost).begin, stored_.size()});
  for (const Range chunk : chunks_of(offloaded, mover.loan_elements())) {
    Deposit part = part_of(chunk);
    const Mover::Loan stored =
        mover.borrow(stored_, chunk, part.replace ? Mover::Access::kWrite : Mover::Access::kReadWrite, earlier);
    const bool lands_in_place = part.replace && stored_.type() == at::kFloat;
    const Mover::Loan landing = lands_in_place ? stored : mover.scratch(at::kFloat, chunk.size());
    const Event landed = mover.download(landing.tensor, part.source, after + landing.ready);
    source_read += landed;
    part.source = landing.tensor;
    const Event combined = context_.streams.host.run(
        kAdding, landed + stored.ready,
        [this, into = stored.tensor, part, seed] { combine(into, part, host_squares_, seed); });
    if (!lands_in_place) mover.give_back(landing, combined);
    settled_[group] += mover.give_back(stored, combined);
  }
  return source_read;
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
