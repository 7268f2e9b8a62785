#include "zero/optimizer.h"

#include <algorithm>
#include <tuple>

namespace shardfit {
namespace {

constexpr double kNormEpsilon = 1e-6;  // As in torch's clip_grad_norm_ and in DeepSpeed.
constexpr Activity kUpdate{Phase::kUpdate, "AdamW"};

}  // namespace

Optimizer::Optimizer(const RankContext& context, Weights& weights, const Gradients& gradients, const Settings& settings)
    : context_(context),
      weights_(weights),
      gradients_(gradients),
      settings_(settings),
      first_moments_(context.memory.array("first_moments", DType::kFloat32)),
      second_moments_(context.memory.array("second_moments", DType::kFloat32)) {
  const Tensor ring = context.memory.buffer("update_ring", at::kFloat);
  if (ring.numel() == 0) return;
  for (const Tensor& slot : ring.view({kUpdateSlots, kOperands, -1}).unbind()) ring_.push_back({slot, {}});
}

// The gaps between segments hold zeros in every operand, and an update leaves them so.
std::vector<Optimizer::Run> Optimizer::runs_of(const Group& group, const std::vector<ops::AdamStep>& steps) {
  const auto fields = [](const ops::AdamStep& step) {
    return std::tie(step.learning_rate, step.beta1, step.beta2, step.epsilon, step.weight_decay, step.gradient_scale,
                    step.step);
  };
  std::vector<Run> runs;
  auto step = steps.begin();
  for (const Segment& segment : group.segments) {
    if (runs.empty() || fields(runs.back().step) != fields(*step)) runs.push_back({{segment.offset}, *step});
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

Optimizer::Updated Optimizer::update_group(int group) {
  const Range in_moments = context_.sharding.owned_in(/*whole_groups=*/false, group);
  const Sources sources{{{&weights_.masters(), weights_.owned_masters(group).begin},
                         {&first_moments_, in_moments.begin},
                         {&second_moments_, in_moments.begin},
                         {&gradients_.stored(), gradients_.owned_range(group).begin}}};
  const int64_t elements = in_moments.size();
  int64_t resident = elements;
  for (const auto& [array, start] : sources) {
    resident = std::min(resident, overlap({start, start + elements}, array->range_of(Tier::kDevice)).size());
  }

  Event done;
  if (resident > 0) {
    Operands operands;
    for (int i = 0; i < kOperands; ++i) {
      operands[i] = sources[i].array->view(Tier::kDevice, Range{0, resident}.shifted(sources[i].start));
    }
    done = queue_on_device(group, 0, operands, {});
  }
  const bool on_host = ring_.empty();
  const int64_t at_once = on_host ? context_.mover.loan_elements() : ring_.front().tensor.size(1);
  for (const Range chunk : chunks_of({resident, elements}, at_once)) {
    done += on_host ? update_on_host(group, sources, chunk) : update_on_device(group, sources, chunk);
  }
  if (!weights_.rounded_share(group).defined()) return {done};
  return {done, on_host ? resident : elements};
}

Event Optimizer::queue_on_device(int group, int64_t offset, const Operands& operands, const Event& after) {
  return context_.streams.compute.run(
      kUpdate, after, [=, this, rounded = weights_.rounded_share(group)] { apply(group, offset, operands, rounded); });
}

Event Optimizer::update_on_host(int group, const Sources& sources, Range chunk) {
  std::array<Mover::Loan, kOperands> loans;
  Operands operands;
  Event ready;
  for (int i = 0; i < kOperands; ++i) {
    const Mover::Access access = i == kGradient ? Mover::Access::kRead : Mover::Access::kReadWrite;
    loans[i] = context_.mover.borrow(*sources[i].array, chunk.shifted(sources[i].start), access, {});
    operands[i] = loans[i].tensor;
    ready += loans[i].ready;
  }
  const Event applied = context_.streams.host.run(
      kUpdate, ready, [this, group, chunk, operands] { apply(group, chunk.begin, operands, {}); });
  Event done;
  for (const Mover::Loan& loan : loans) done += context_.mover.give_back(loan, applied);
  return done;
}

// What lies on the device is used where it is.
Event Optimizer::update_on_device(int group, const Sources& sources, Range chunk) {
  Lease slot = std::move(ring_.front());
  ring_.pop_front();
  Operands operands;
  Event ready;
  for (int i = 0; i < kOperands; ++i) {
    const TieredArray& array = *sources[i].array;
    const Range range = chunk.shifted(sources[i].start);
    if (array.holds(Tier::kDevice, range)) {
      operands[i] = array.view(Tier::kDevice, range);
    } else {
      operands[i] = slot.tensor.select(0, i).view(array.type()).narrow(0, 0, range.size());
      ready += context_.mover.fetch(operands[i], array, range, slot.ready);
    }
  }
  const Event applied = queue_on_device(group, chunk.begin, operands, ready);
  Event done = applied;
  for (int i = 0; i < kGradient; ++i) {
    done += context_.mover.store(*sources[i].array, chunk.shifted(sources[i].start), operands[i], applied);
  }
  slot.ready += done;
  ring_.push_back(std::move(slot));
  return done;
}

// The operands start `offset` elements into this rank's share of the group. `rounded` is the 16-bit copy of that
// whole share, or undefined.
void Optimizer::apply(int group, int64_t offset, const Operands& operands, const Tensor& rounded) const {
  const auto& [masters, first_moment, second_moment, gradient] = operands;
  const Range covered = Range{0, masters.numel()}.shifted(context_.sharding.owned(group).begin + offset);
  for (const Run& run : runs_[group]) {
    const Range part = overlap(covered, run.range).shifted(-covered.begin);
    if (part.size() == 0) continue;
    if (rounded.defined()) {
      ops::adamw_and_cast(slice(rounded, part.shifted(offset)), slice(masters, part), slice(first_moment, part),
                          slice(second_moment, part), slice(gradient, part), run.step);
    } else {
      ops::adamw(slice(masters, part), slice(first_moment, part), slice(second_moment, part), slice(gradient, part),
                 run.step);
    }
  }
}

}  // namespace shardfit
