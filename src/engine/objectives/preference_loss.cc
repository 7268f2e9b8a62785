#include "objectives/preference_loss.h"

#include <algorithm>
#include <cmath>

namespace shardfit {
namespace {

// fp32 rounds the log-probability of a sure answer to 0, whose odds would be infinite.
constexpr double kSurestMean = -1e-7;

// A function's value and derivative at one point.
struct Sloped {
  double value;
  double slope;
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
Sloped minus_log_logistic(double x) { return {std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))), -logistic(-x)}; }

// By the answer's sum.
Sloped value_of(const PreferenceSettings& settings, const ScoredAnswer& answer) {
  const double share = settings.per_token ? 1 / answer.tokens : 1;
  return {(answer.sum - answer.reference) * share, share};
}

Sloped log_odds_of(Sloped log_probability) {
  const double x = std::min(log_probability.value, kSurestMean);
  const double against = -std::expm1(x);
  return {x - std::log(against), log_probability.slope / against};
}

Sloped loss_of_gap(const PreferenceSettings& settings, double gap, double margin) {
  const double beta = settings.beta;
  if (settings.loss == PairLoss::kHinge) return beta * gap >= 1 ? Sloped{0, 0} : Sloped{1 - beta * gap, -beta};
  if (settings.loss == PairLoss::kSquared) return {std::pow(gap - 0.5 / beta, 2), 2 * (gap - 0.5 / beta)};
  if (settings.loss == PairLoss::kOdds) {
    const Sloped loss = minus_log_logistic(gap);
    return {beta * loss.value, beta * loss.slope};
  }
  const double doubt = settings.label_smoothing;
  const Sloped as_given = minus_log_logistic(beta * gap - margin);
  const Sloped reversed = minus_log_logistic(margin - beta * gap);
  return {(1 - doubt) * as_given.value + doubt * reversed.value,
          beta * ((1 - doubt) * as_given.slope - doubt * reversed.slope)};
}

}  // namespace

Judgement judge_pair(const PreferenceSettings& settings, const ScoredAnswer& chosen, const ScoredAnswer& rejected,
                     double margin) {
  Sloped good = value_of(settings, chosen);
  Sloped bad = value_of(settings, rejected);
  Judgement judged{.rewards = {settings.beta * good.value, settings.beta * bad.value}};
  if (settings.loss == PairLoss::kOdds) {
    good = log_odds_of(good);
    bad = log_odds_of(bad);
    judged.log_odds = good.value - bad.value;
  }
  const Sloped loss = loss_of_gap(settings, good.value - bad.value, settings.margin + margin);
  const double pull = 2 * settings.centering * (good.value + bad.value);
  judged.centering = settings.centering * std::pow(good.value + bad.value, 2);
  judged.loss = loss.value + judged.centering;
  judged.slopes = {(pull + loss.slope) * good.slope, (pull - loss.slope) * bad.slope};
  return judged;
}

Judgement judge_rated(const PreferenceSettings& settings, const ScoredAnswer& answer, bool is_desirable, double kl) {
  const double ratio = answer.sum - answer.reference;
  const double weight = is_desirable ? settings.desirable_weight : settings.undesirable_weight;
  const double factor = is_desirable ? -settings.beta : settings.beta;
  const double chance = logistic(factor * (ratio - kl));
  return {.loss = weight * chance,
          .slopes = {weight * factor * chance * (1 - chance), 0},
          .rewards = {settings.beta * ratio, 0}};
}

}  // namespace shardfit
