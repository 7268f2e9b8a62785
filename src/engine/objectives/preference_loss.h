// The losses of preference training, each of one sample, in fp64. See config/preference.h.
#pragma once

#include <array>

#include "config/preference.h"

namespace shardfit {

struct ScoredAnswer {
  double sum = 0;        // Of its tokens' log-probabilities; or a reward model's score.
  double reference = 0;  // The same under the reference model, if there is one.
  double tokens = 0;
};

struct Judgement {
  double loss = 0;
  std::array<double, 2> slopes{};  // Of the loss by each answer's sum.
  std::array<double, 2> rewards{};
  double log_odds = 0;   // Of the chosen answer against the rejected one, under PairLoss::kOdds.
  double centering = 0;  // A part of the loss.
};

// `margin` adds to the settings'.
Judgement judge_pair(const PreferenceSettings& settings, const ScoredAnswer& chosen, const ScoredAnswer& rejected,
                     double margin);

// KTO. `kl` is the estimate of how far the model has moved from the reference, and has no gradient.
Judgement judge_rated(const PreferenceSettings& settings, const ScoredAnswer& answer, bool is_desirable, double kl);

}  // namespace shardfit
