#include "zero/optimizer.h"

#include <algorithm>

namespace shardfit {
namespace {

constexpr double kNormEpsilon = 1e-6;  // As in torch's clip_grad_norm_ and in DeepSpeed.

int64_t leading_on_device(const TieredArray& array, Range range) {
  return overlap(range, array.range_of(Tier::kDevice)).size();
}

}  // namespace

Optimizer::Optimizer(const RankContext& context, Weights& weights, const Gradients& gradients,
                     const OptimizerSettings& settings)
    : context_(context),
      weights_(weights),
      gradients_(gradients),
      settings_(settings),
      first_moments_(context.memory.array("first_moments", DType::kFloat32)),
      second_moments_(context.memory.array("second_moments", DType::kFloat32)) {}

void Optimizer::update(double learning_rate, double gradient_norm) {
  const double limit = settings_.max_grad_norm;
  const ops::AdamStep step{.learning_rate = learning_rate,
                           .beta1 = settings_.beta1,
                           .beta2 = settings_.beta2,
                           .epsilon = settings_.epsilon,
                           .weight_decay = settings_.weight_decay,
                           .gradient_scale = limit > 0 ? std::min(1.0, limit / (gradient_norm + kNormEpsilon)) : 1.0,
                           .step = ++updates_};
  // All updates are queued before any gather, so that the host's share does not wait in line behind one.
  std::vector<Event> updated(context_.sharding.group_count());
  for (int group = 0; group < std::ssize(updated); ++group) updated[group] = update_group(group, step);
  for (int group = 0; group < std::ssize(updated); ++group) weights_.publish(group, updated[group]);
}

Event Optimizer::update_group(int group, const ops::AdamStep& step) {
  const TieredArray& masters = weights_.masters();
  const TieredArray& gradients = gradients_.stored();
  const Range in_masters = weights_.owned_masters(group);
  const Range in_gradients = gradients_.owned_range(group);
  const Range in_moments = context_.sharding.owned_in(/*whole_groups=*/false, group);
  const Range resident{0, std::min({leading_on_device(masters, in_masters), leading_on_device(gradients, in_gradients),
                                    leading_on_device(first_moments_, in_moments)})};

  Event done;
  if (resident.size() > 0) {
    const Operands operands{masters.view(Tier::kDevice, resident.shifted(in_masters.begin)),
                            first_moments_.view(Tier::kDevice, resident.shifted(in_moments.begin)),
                            second_moments_.view(Tier::kDevice, resident.shifted(in_moments.begin)),
                            gradients.view(Tier::kDevice, resident.shifted(in_gradients.begin))};
    done = context_.streams.compute.run({}, [this, group, operands, step] { apply(group, 0, operands, step); });
  }

  Mover& mover = context_.mover;
  for (const Range chunk : chunks_of({resident.end, in_masters.size()}, mover.loan_elements())) {
    const std::array loans = {
        mover.borrow(masters, chunk.shifted(in_masters.begin), Mover::Access::kReadWrite, {}),
        mover.borrow(first_moments_, chunk.shifted(in_moments.begin), Mover::Access::kReadWrite, {}),
        mover.borrow(second_moments_, chunk.shifted(in_moments.begin), Mover::Access::kReadWrite, {}),
        mover.borrow(gradients, chunk.shifted(in_gradients.begin), Mover::Access::kRead, {})};
    Event ready;
    for (const Mover::Loan& loan : loans) ready += loan.ready;
    const Operands operands{loans[0].tensor, loans[1].tensor, loans[2].tensor, loans[3].tensor};
    const Event applied = context_.streams.host.run(
        ready, [this, group, chunk, operands, step] { apply(group, chunk.begin, operands, step); });
    for (const Mover::Loan& loan : loans) done += mover.give_back(loan, applied);
  }
  return done;
}

// The operands start `offset` elements into this rank's share of the group.
void Optimizer::apply(int group, int64_t offset, const Operands& operands, const ops::AdamStep& step) const {
  const Range covered = Range{0, operands.masters.numel()}.shifted(context_.sharding.owned(group).begin + offset);
  for (const Segment& segment : context_.sharding.groups()[group].segments) {
    const Range part = overlap(covered, {segment.offset, segment.offset + segment.elements}).shifted(-covered.begin);
    if (part.size() == 0) continue;
    ops::AdamStep own = step;
    own.learning_rate *= segment.rate;
    if (!segment.decay && !settings_.decay_everything) own.weight_decay = 0;
    ops::adamw(slice(operands.masters, part), slice(operands.first_moment, part), slice(operands.second_moment, part),
               slice(operands.gradient, part), own);
  }
}

}  // namespace shardfit
