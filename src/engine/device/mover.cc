#include "device/mover.h"

#include "base/error.h"
#include "device/pinned.h"
#include "device/tier_check.h"

namespace shardfit {
namespace {

// Calls action(tier, part, the same elements of `mirror`) for each tier that holds a part of `range`.
template <class Action>
void for_each_tier(const TieredArray& array, Range range, const Tensor& mirror, const Action& action) {
  for (const Tier tier : {Tier::kDevice, Tier::kHost, Tier::kDisk}) {
    const Range part = overlap(range, array.range_of(tier));
    if (part.size() > 0) action(tier, part, slice(mirror, part.shifted(-range.begin)));
  }
}

Event copy_within_tier(Stream& stream, const Tensor& to, const Tensor& from, const Event& after) {
  return stream.run({Phase::kWaitingForCopies, to.scalar_type() == from.scalar_type() ? "copy" : "cast"}, after,
                    [to, from] {
                      check_operands("copy", {&to, &from});
                      to.copy_(from);
                    });
}

Event copy_over_link(Stream& stream, const Tensor& to, const Tensor& from, const Event& after) {
  return stream.run(after, [to, from] { copy_pinned(to, from); });
}

}  // namespace

Mover::Mover(Streams& streams, const Tensor& staging, int64_t slots)
    : streams_(streams), loan_elements_(staging.numel() / slots / size_of(DType::kFloat32).count) {
  for (const Tensor& bytes : staging.chunk(slots)) slots_.push_back({bytes});
}

Mover::Loan Mover::scratch(at::ScalarType type, int64_t elements) {
  Loan loan;
  loan.slot = next_slot_;
  next_slot_ = (next_slot_ + 1) % static_cast<int>(slots_.size());
  Slot& slot = slots_[loan.slot];
  SHARDFIT_ASSERT(!slot.lent && elements <= loan_elements_);
  slot.lent = true;
  loan.tensor = slot.bytes.view(type).narrow(0, 0, elements);
  loan.ready = slot.free;
  return loan;
}

Mover::Loan Mover::borrow(const TieredArray& array, Range range, Access access, const Event& after) {
  if (array.holds(Tier::kHost, range)) return {{array.view(Tier::kHost, range), after}};
  Loan loan = scratch(array.type(), range.size());
  loan.range = range;
  loan.ready += after;
  if (access != Access::kWrite) loan.ready = fill(loan, array, loan.ready);
  if (access != Access::kRead) loan.written = &array;
  return loan;
}

Event Mover::give_back(const Loan& loan, const Event& done) {
  if (loan.slot < 0) return done;
  Slot& slot = slots_[loan.slot];
  slot.lent = false;
  slot.free = loan.written == nullptr ? done : drain(loan, *loan.written, done);
  return slot.free;
}

Event Mover::fill(const Loan& loan, const TieredArray& array, const Event& after) {
  Event done;
  for_each_tier(array, loan.range, loan.tensor, [&](Tier tier, Range part, const Tensor& into) {
    if (tier == Tier::kDevice) done += download(into, array.view(tier, part), after);
    if (tier == Tier::kHost) done += copy_within_tier(streams_.host, into, array.view(tier, part), after);
    if (tier == Tier::kDisk) done += streams_.disk_read.run(after, [&array, part, into] { array.read(part, into); });
  });
  return done;
}

Event Mover::drain(const Loan& loan, const TieredArray& array, const Event& after) {
  Event done;
  for_each_tier(array, loan.range, loan.tensor, [&](Tier tier, Range part, const Tensor& from) {
    if (tier == Tier::kDevice) done += upload(array.view(tier, part), from, after);
    if (tier == Tier::kHost) done += copy_within_tier(streams_.host, array.view(tier, part), from, after);
    if (tier == Tier::kDisk) done += streams_.disk_write.run(after, [&array, part, from] { array.write(part, from); });
  });
  return done;
}

Event Mover::upload(const Tensor& device, const Tensor& host, const Event& after) {
  return copy_over_link(streams_.upload, device, host, after);
}

Event Mover::download(const Tensor& host, const Tensor& device, const Event& after) {
  return copy_over_link(streams_.download, host, device, after);
}

Event Mover::copy_on_device(const Tensor& to, const Tensor& from, const Event& after) {
  if (to.const_data_ptr() == from.const_data_ptr()) return after;
  return copy_within_tier(streams_.exchange, to, from, after);
}

Event Mover::fetch(const Tensor& device, const TieredArray& array, Range range, const Event& after) {
  Event done = after;
  for_each_tier(array, range, device, [&](Tier tier, Range part, const Tensor& into) {
    if (tier == Tier::kDevice) {
      done += copy_on_device(into, array.view(tier, part), after);
      return;
    }
    for (const Range chunk : chunks_of(part, loan_elements_)) {
      Loan loan = borrow(array, chunk, Access::kRead, after);
      if (array.type() != device.scalar_type()) {
        Loan cast = scratch(device.scalar_type(), chunk.size());
        cast.ready =
            give_back(loan, copy_within_tier(streams_.cast, cast.tensor, loan.tensor, loan.ready + cast.ready));
        loan = cast;
      }
      done += give_back(loan, upload(slice(into, chunk.shifted(-part.begin)), loan.tensor, loan.ready));
    }
  });
  return done;
}

Event Mover::store(const TieredArray& array, Range range, const Tensor& device, const Event& after) {
  Event done = after;
  for_each_tier(array, range, device, [&](Tier tier, Range part, const Tensor& from) {
    if (tier == Tier::kDevice) {
      done += copy_on_device(array.view(tier, part), from, after);
      return;
    }
    for (const Range chunk : chunks_of(part, loan_elements_)) {
      const Loan loan = borrow(array, chunk, Access::kWrite, after);
      done += give_back(loan, download(loan.tensor, slice(from, chunk.shifted(-part.begin)), loan.ready));
    }
  });
  return done;
}

}  // namespace shardfit
