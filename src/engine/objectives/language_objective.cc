#include "objectives/language_objective.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

// Of the loss of guessing. A trained model stays under half of it, even with a template that it has never seen.
constexpr double kUntrainedShare = 0.9;

enum AccuracyTally { kTargets, kHits, kRows, kRowsAllHit, kRowShares };

// The gradient of one target shrinks as the step grows, and in fp16 would vanish long before the loss scale has caught
// up. The peers make up for that by a factor of the rank count. This power of two follows from the step's rows instead,
// so that the layout does not decide which steps overflow.
double boost_for(int64_t targets, DType compute) {
  constexpr int64_t kTargetsOfOneRank = 8192;
  if (compute != DType::kFloat16 || targets < kTargetsOfOneRank) return 1;
  return static_cast<double>(std::bit_floor(static_cast<std::uint64_t>(targets / kTargetsOfOneRank)));
}

}  // namespace

DealtStep LanguageObjective::deal_step(const RowList& examples, int64_t step, double loss_scale) {
  const Dataset& dataset = parts_.prepared.dataset;
  DealtStep dealt{{deal({dataset.train, dataset.train_examples.flatten(examples), dropout_key(step)}, step)}};
  const int64_t targets = dealt.deals[0].targets;
  dealt.loss_factor = 1 / static_cast<double>(targets);
  dealt.gradient_scale = loss_scale * boost_for(targets, parts_.model.compute);
  weight_ = dealt.gradient_scale * dealt.loss_factor;
  return dealt;
}

void LanguageObjective::take_outputs(const Deal&, int64_t, const SharedBatch& batch) {
  head_.judge(batch, [&sums = parts_.sums, batch](TargetScores scores) {
    StepSums::Tallies& tallies = sums.tallies();
    double loss = 0;
    for (const int64_t row : batch->rows) {
      const std::vector<float> weights = batch->from->target_weights(row);
      const auto targets = static_cast<double>(weights.size());
      double hits = 0;
      for (int64_t i = 0; i < std::ssize(weights); ++i) {
        scores.weights[i] = weights[i];
        loss -= weights[i] * scores.value(i);
        hits += scores.is_first_choice(i) ? 1 : 0;
      }
      scores.skip(std::ssize(weights));
      tallies[kTargets] += targets;
      tallies[kHits] += hits;
      tallies[kRows] += 1;
      tallies[kRowsAllHit] += hits == targets ? 1 : 0;
      tallies[kRowShares] += hits / targets;
    }
    sums.add_loss(loss);
  });
}

// Without weights, the backward need not wait for the host.
void LanguageObjective::backward(const Deal&, int64_t, const Swept& swept, bool last) {
  const TokenRows& from = *swept.batch->from;
  const bool is_weighted =
      std::ranges::any_of(swept.batch->rows, [&](int64_t row) { return !from.weights(row).empty(); });
  is_weighted ? head_.backward_with_weights(swept, weight_, last) : head_.backward(swept, weight_, last);
}

Metrics LanguageObjective::metrics(const StepSums::Totals& totals) const {
  const StepSums::Tallies& sums = totals.tallies;
  Metrics all = {{"token_acc", sums[kHits] / sums[kTargets]}};
  const std::string& by_row = parts_.prepared.job.output.row_accuracy;
  if (!by_row.empty()) all[by_row] = sums[by_row == "seq_acc" ? kRowsAllHit : kRowShares] / sums[kRows];
  return all;
}

Evaluated LanguageObjective::evaluate() {
  const TokenRows& rows = parts_.prepared.dataset.evaluation;
  const StepSums::Totals totals = total_over(rows, rows.count());
  return {totals.loss / totals.tallies[kTargets], metrics(totals)};
}

void LanguageObjective::judge_first_loss(double loss) const {
  const int64_t vocabulary = parts_.model.spec.vocabulary;
  const double guessing = std::log(static_cast<double>(vocabulary));
  if (!std::isfinite(loss) || loss < kUntrainedShare * guessing) return;
  log_warning(
      fmt::format("the first loss is {:.2f}, which looks like an untrained model's: guessing among {} tokens gives "
                  "{:.2f}. Check that the weights, the tokenizer and the template belong together.",
                  loss, with_commas(vocabulary), guessing));
}

}  // namespace shardfit
