#include "zero/optimizer.h"

#include <algorithm>
#include <tuple>

#include "ops/packed.h"

namespace shardfit {
namespace {

constexpr double kNormEpsilon = 1e-6;  // As in torch's clip_grad_norm_ and in DeepSpeed.
constexpr Activity kUpdate{Phase::kUpdate, "AdamW"};

}  // namespace

Optimizer::Optimizer(const RankContext& context, Weights& weights, const Gradients& gradients, const Settings& settings)
    : context_(context), weights_(weights), gradients_(gradients), settings_(settings), moments_(context) {
  const Tensor ring = context.memory.buffer("update_ring", at::kFloat);
  if (ring.numel() == 0) return;
  for (const Tensor& slot : ring.view({kUpdateSlots, kOperands, -1}).unbind()) ring_.push_back({slot, {}});
}

// The gaps between segments hold zeros in every operand, and an fp32 update leaves them so.
std::vector<Optimizer::Run> Optimizer::runs_of(const Group& group, const std::vector<ops::AdamStep>& steps) {
  const auto fields = [](const ops::AdamStep& step) {
    return std::tie(step.learning_rate, step.beta1, step.beta2, step.epsilon, step.weight_decay, step.gradient_scale,
                    step.step);
  };
  std::vector<Run> runs;
  auto step = steps.begin();
  for (const Segment& segment : group.segments) {
    const bool narrow = segment.narrow_moments;
    if (runs.empty() || fields(runs.back().step) != fields(*step) || runs.back().narrow != narrow ||
        (narrow && runs.back().range.end != segment.offset)) {
      runs.push_back({{segment.offset}, *step, narrow});
    }
    runs.back().range.end = segment.offset + segment.elements;
    ++step;
  }
  std::erase_if(runs, [](const Run& run) { return run.step.step == 0; });
  return runs;
}

void Optimizer::update(double learning_rate, double gradient_norm, double loss_scale) {
  const double limit = settings_.max_grad_norm;
  const double clipping = limit > 0 ? std::min(1.0, limit / (gradient_norm + kNormEpsilon)) : 1.0;
  const ops::AdamStep step{.learning_rate = learning_rate,
                           .beta1 = settings_.beta1,
                           .beta2 = settings_.beta2,
                           .epsilon = settings_.epsilon,
                           .weight_decay = settings_.weight_decay,
                           .gradient_scale = clipping / loss_scale,
                           .step = ++updates_};
  std::vector<std::vector<ops::AdamStep>> steps;
  for (const Group& group : context_.sharding.groups()) {
    std::vector<ops::AdamStep>& of_group = steps.emplace_back();
    for (const Segment& segment : group.segments) {
      ops::AdamStep& own = of_group.emplace_back(step);
      own.learning_rate *= segment.rate;
      if (!segment.decay && !settings_.decay_everything) own.weight_decay = 0;
    }
  }
  update(steps);
}

void Optimizer::update(const std::vector<std::vector<ops::AdamStep>>& steps) {
  runs_.clear();
  for (const Group& group : context_.sharding.groups()) runs_.push_back(runs_of(group, steps[runs_.size()]));
  // All updates are queued before any gather, so that the host's share does not wait in line behind one.
  std::vector<Updated> updated(context_.sharding.group_count());
  for (int group = 0; group < std::ssize(updated); ++group) updated[group] = update_group(group);
  for (int group = 0; group < std::ssize(updated); ++group) {
    weights_.publish(group, updated[group].done, updated[group].rounded);
  }
}

Optimizer::Sources Optimizer::sources_of(int group, const Moments::Piece& piece) const {
  const int64_t offset = piece.range.begin - context_.sharding.owned(group).begin;
  return {{{&weights_.masters(), weights_.owned_masters(group).begin + offset},
           {piece.narrow ? &moments_.codes : &moments_.first, piece.start},
           piece.narrow ? Source{&moments_.scales, piece.start, kElementsPerMomentScale}
                        : Source{&moments_.second, piece.start},
           {&gradients_.stored(), gradients_.owned_range(group).begin + offset}}};
}

Optimizer::Updated Optimizer::update_group(int group) {
  const bool on_host = ring_.empty();
  const int64_t at_once = on_host ? context_.mover.loan_elements() : ring_.front().tensor.size(1);
  const Range owned = context_.sharding.owned(group);
  Updated updated;
  for (const Moments::Piece& piece : moments_.pieces[group]) {
    const Sources sources = sources_of(group, piece);
    const auto part_of = [&](Range chunk) { return Part{group, chunk.shifted(piece.range.begin), piece.narrow}; };
    const Range all{0, piece.range.size()};
    int64_t resident = all.end;
    for (const Source& source : sources) {
      resident =
          std::min(resident, overlap(source.of(all), source.array->range_of(Tier::kDevice)).size() * source.each);
    }

    if (resident > 0) {
      Operands operands;
      for (int i = 0; i < kOperands; ++i) {
        operands[i] = sources[i].array->view(Tier::kDevice, sources[i].of({0, resident}));
      }
      updated.done += queue_on_device(part_of({0, resident}), operands, {});
    }
    for (const Range chunk : chunks_of({resident, all.end}, at_once)) {
      updated.done +=
          on_host ? update_on_host(part_of(chunk), sources, chunk) : update_on_device(part_of(chunk), sources, chunk);
    }
    if (owned.begin + updated.rounded == piece.range.begin) updated.rounded += on_host ? resident : all.end;
  }
  if (!weights_.rounded_share(group).defined()) updated.rounded = 0;
  return updated;
}

Event Optimizer::queue_on_device(const Part& part, const Operands& operands, const Event& after) {
  Tensor rounded = weights_.rounded_share(part.group);
  if (rounded.defined()) rounded = slice(rounded, part.range.shifted(-context_.sharding.owned(part.group).begin));
  return context_.streams.compute.run(kUpdate, after,
                                      [this, part, operands, rounded] { apply(part, operands, rounded); });
}

Event Optimizer::update_on_host(const Part& part, const Sources& sources, Range chunk) {
  std::array<Mover::Loan, kOperands> loans;
  Operands operands;
  Event ready;
  for (int i = 0; i < kOperands; ++i) {
    const Mover::Access access = i == kGradient ? Mover::Access::kRead : Mover::Access::kReadWrite;
    loans[i] = context_.mover.borrow(*sources[i].array, sources[i].of(chunk), access, {});
    operands[i] = loans[i].tensor;
    ready += loans[i].ready;
  }
  const Event applied =
      context_.streams.host.run(kUpdate, ready, [this, part, operands] { apply(part, operands, {}); });
  Event done;
  for (const Mover::Loan& loan : loans) done += context_.mover.give_back(loan, applied);
  return done;
}

// What lies on the device is used where it is.
Event Optimizer::update_on_device(const Part& part, const Sources& sources, Range chunk) {
  Lease slot = std::move(ring_.front());
  ring_.pop_front();
  Operands operands;
  Event ready;
  for (int i = 0; i < kOperands; ++i) {
    const TieredArray& array = *sources[i].array;
    const Range range = sources[i].of(chunk);
    if (array.holds(Tier::kDevice, range)) {
      operands[i] = array.view(Tier::kDevice, range);
    } else {
      operands[i] = slot.tensor.select(0, i).view(array.type()).narrow(0, 0, range.size());
      ready += context_.mover.fetch(operands[i], array, range, slot.ready);
    }
  }
  const Event applied = queue_on_device(part, operands, ready);
  Event done = applied;
  for (int i = 0; i < kGradient; ++i) {
    done += context_.mover.store(*sources[i].array, sources[i].of(chunk), operands[i], applied);
  }
  slot.ready += done;
  ring_.push_back(std::move(slot));
  return done;
}

// `rounded` is the 16-bit copy of the part, or undefined.
void Optimizer::apply(const Part& part, const Operands& operands, const Tensor& rounded) const {
  const auto& [masters, first, second, gradient] = operands;
  for (const Run& run : runs_[part.group]) {
    const Range own = overlap(part.range, run.range).shifted(-part.range.begin);
    if (own.size() == 0 || run.narrow != part.narrow) continue;
    const Tensor copy = rounded.defined() ? slice(rounded, own) : Tensor();
    if (part.narrow) {
      const Range scales{own.begin / kByteBlock * 2, ceil_div(own.end, kByteBlock) * 2};
      ops::adamw_8bit(copy, slice(masters, own), {slice(first, own).view(at::kByte), slice(second, scales)},
                      slice(gradient, own), run.step);
    } else if (copy.defined()) {
      ops::adamw_and_cast(copy, slice(masters, own), slice(first, own), slice(second, own), slice(gradient, own),
                          run.step);
    } else {
      ops::adamw(slice(masters, own), slice(first, own), slice(second, own), slice(gradient, own), run.step);
    }
  }
}

}  // namespace shardfit
