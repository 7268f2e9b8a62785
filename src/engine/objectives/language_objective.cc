#include "objectives/language_objective.h"

#include <fmt/core.h>

#include <bit>
#include <cmath>

#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

// Of the loss of guessing. A trained model stays under half of it, even with a template that it has never seen.
constexpr double kUntrainedShare = 0.9;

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
  parts_.rank.streams.compute.run({}, [this, batch] { head_->add_loss(*batch, parts_.sums.loss()); });
}

void LanguageObjective::backward(const Deal&, int64_t, const Swept& swept, bool last) {
  head_.backward(swept, weight_, last);
}

Evaluated LanguageObjective::evaluate() {
  double loss = 0;
  int64_t targets = 0;
  for_each_deal(parts_.prepared.dataset.evaluation, "Evaluating", [&](const Deal& deal) {
    for (int64_t sweep = 0; sweep < deal.sweeps(); ++sweep) {
      take_outputs(deal, sweep, forward(deal, sweep, /*for_backward=*/false).batch);
    }
    loss += parts_.sums.collect().loss;
    targets += deal.targets;
  });
  return {loss / static_cast<double>(targets)};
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
