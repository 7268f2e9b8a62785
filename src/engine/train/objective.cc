#include "train/objective.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"

namespace shardfit {
namespace {

// The gradient of one target shrinks as the step grows, and in fp16 would vanish long before the loss scale has caught
// up. The peers make up for that by a factor of the rank count. This power of two follows from the step's rows instead,
// so that the layout does not decide which steps overflow.
double boost_for(int64_t targets, DType compute) {
  constexpr int64_t kTargetsOfOneRank = 8192;
  if (compute != DType::kFloat16 || targets < kTargetsOfOneRank) return 1;
  return static_cast<double>(std::bit_floor(static_cast<std::uint64_t>(targets / kTargetsOfOneRank)));
}

}  // namespace

Objective::Dealt Objective::deal(const RowsInPlay& rows, int64_t turn) const {
  const Placement& placement = parts_.model.placement;
  const RowCost& cost = parts_.model.layout.cost;
  Dealt dealt;
  std::vector<RowSize> sizes;
  for (const int64_t row : rows.list) {
    const RowSize size = sizes.emplace_back(rows.from.sizes()[row]);
    dealt.targets += size.targets;
    dealt.flops += cost.of(size);
  }
  RowList places(sizes.size());
  std::iota(places.begin(), places.end(), 0);
  std::vector<RowList> shares = deal_rows(sizes, places, placement.ranks, cost);
  std::rotate(shares.begin(), shares.begin() + turn % placement.ranks, shares.end());
  for (const RowList& share : shares) {
    int64_t& tokens = dealt.rank_tokens.emplace_back(0);
    for (const int64_t place : share) tokens += sizes[place].tokens;
  }
  dealt.sweeps = pack_sweeps(sizes, shares, placement.limits, cost);
  return dealt;
}

std::optional<std::uint64_t> Objective::dropout_key(int64_t step) const {
  if (!parts_.model.layout.has_dropout) return std::nullopt;
  return random_bits(random_key(parts_.prepared.job.seed, "dropout"), step);
}

void Objective::for_each_list(const TokenRows& from, std::string_view activity,
                              const std::function<void(const RowsInPlay&)>& action) const {
  for (const Range range : chunks_of({0, from.count()}, kRowsDealtAtOnce * parts_.model.placement.ranks)) {
    if (parts_.rank.collectives.rank() == 0) {
      show_status(fmt::format("{}: {} of {}", activity, with_commas(range.begin), counted(from.count(), "row")));
    }
    RowsInPlay rows{from, RowList(range.size())};
    std::iota(rows.list.begin(), rows.list.end(), range.begin);
    action(rows);
  }
}

Measured LanguageObjective::compute_gradient(const RowList& examples, int64_t step, double loss_scale) {
  const Dataset& dataset = parts_.prepared.dataset;
  const RowsInPlay rows{dataset.train, dataset.train_examples.flatten(examples), dropout_key(step)};
  const Dealt dealt = deal(rows, step);
  const double per_target = 1 / static_cast<double>(dealt.targets);
  const double scale = loss_scale * boost_for(dealt.targets, parts_.model.placement.compute);
  parts_.gradients.start_step(step);
  for (const SweepRows& sweep : own(dealt)) {
    const Sweeper::SharedBatch batch = parts_.sweeper.forward(rows, sweep, /*for_backward=*/true);
    parts_.sweeper.backward(batch, scale * per_target, /*last=*/&sweep == &own(dealt).back());
  }
  parts_.gradients.finish_step();
  const StepSums::Totals totals = parts_.sums.collect();
  return {.loss = totals.loss * per_target,
          .gradient_norm = std::sqrt(totals.squares) / scale,
          .rank_tokens = dealt.rank_tokens,
          .flops = dealt.flops,
          .gradient_scale = scale};
}

Measured LanguageObjective::evaluate() {
  double loss = 0;
  int64_t targets = 0;
  for_each_list(parts_.prepared.dataset.evaluation, "Evaluating", [&](const RowsInPlay& rows) {
    const Dealt dealt = deal(rows, 0);
    for (const SweepRows& sweep : own(dealt)) parts_.sweeper.forward(rows, sweep, /*for_backward=*/false);
    loss += parts_.sums.collect().loss;
    targets += dealt.targets;
  });
  return {.loss = loss / static_cast<double>(targets)};
}

}  // namespace shardfit
