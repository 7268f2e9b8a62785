#include "objectives/objective.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "objectives/embedding_objective.h"
#include "objectives/language_objective.h"
#include "objectives/preference_objective.h"

namespace shardfit {

Swept Objective::forward(const Deal& deal, int64_t sweep, bool for_backward) {
  Swept swept = parts_.sweeper.forward(deal.rows, deal.own[sweep], head_.units(for_backward), for_backward);
  head_.forward(swept);
  return swept;
}

void Objective::foresee(const RowList& examples, int64_t step) const {
  if (!parts_.model.layout.tower) return;
  const Dataset& dataset = parts_.prepared.dataset;
  foresee(deal({dataset.train, dataset.train_examples.flatten(examples)}, step));
}

void Objective::foresee(const Deal& dealt) const {
  for (const SweepRows& sweep : dealt.own) {
    for (const RowList& pass : sweep) {
      for (const int64_t place : pass) parts_.sweeper.images().expect(dealt.rows.from, dealt.rows.list[place]);
    }
  }
}

std::optional<std::uint64_t> Objective::dropout_key(int64_t step) const {
  if (!parts_.model.layout.has_dropout) return std::nullopt;
  return random_bits(random_key(parts_.prepared.job.seed, "dropout"), step);
}

void Objective::for_each_deal(const TokenRows& from, int64_t count, std::string_view activity,
                              const std::function<void(const Deal&)>& action) const {
  for (const Range range : chunks_of({0, count}, kRowsDealtAtOnce * parts_.rank.sharding.placement().ranks)) {
    if (is_leader()) {
      show_status(fmt::format("{}: {} of {}", activity, with_commas(range.begin), counted(count, "row")));
    }
    RowList list(range.size());
    std::iota(list.begin(), list.end(), range.begin);
    const Deal dealt = deal({from, std::move(list)}, 0);
    foresee(dealt);
    action(dealt);
  }
}

StepSums::Totals Objective::total_over(const TokenRows& from, int64_t count) {
  StepSums::Totals all;
  for_each_deal(from, count, "Evaluating", [&](const Deal& deal) {
    for (int64_t sweep = 0; sweep < deal.sweeps(); ++sweep) {
      take_outputs(deal, sweep, forward(deal, sweep, /*for_backward=*/false).batch);
    }
    const StepSums::Totals some = parts_.sums.collect();
    all.loss += some.loss;
    std::ranges::transform(all.tallies, some.tallies, all.tallies.begin(), std::plus());
  });
  return all;
}

std::unique_ptr<Objective> make_objective(const Objective::Parts& parts) {
  if (parts.prepared.job.data.traits().compares_answers()) return std::make_unique<PreferenceObjective>(parts);
  if (parts.prepared.job.data.task == Task::kEmbedding) return std::make_unique<EmbeddingObjective>(parts);
  return std::make_unique<LanguageObjective>(parts);
}

}  // namespace shardfit
