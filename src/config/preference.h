// Learning from preferences, as plain values. docs/preferences.md gives each method in these terms.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace shardfit {

// Of x, the value of the chosen answer less that of the rejected one.
enum class PairLoss {
  kSigmoid,  // -log sigmoid(beta x - margin)
  kHinge,    // max(0, 1 - beta x)
  kSquared,  // (x - 1 / (2 beta))^2
  kOdds      // -beta log sigmoid(x), where the values are first turned into log odds.
};

// An answer's value is its summed log-probability, or a reward model's score.
struct PreferenceSettings {
  PairLoss loss = PairLoss::kSigmoid;
  bool has_reference = false;  // The value is taken relative to the reference model's.
  bool per_token = false;      // It is divided by the answer's tokens.
  double beta = 0.1;
  double margin = 0;
  double label_smoothing = 0;
  double sft_weight = 0;        // Of the cross-entropy of the chosen, or desirable, answers.
  double centering = 0;         // Of the square of the sum of a pair's values.
  double desirable_weight = 1;  // Of samples that are rated one by one.
  double undesirable_weight = 1;

  std::string reference_model;  // Empty: the job's model, without any adapter.
  std::vector<Path> reference_adapters;

  // Where the trainers differ.
  bool dropout = false;
  bool sft_by_token = false;            // The cross-entropy is a micro-batch's mean over tokens, not over answers.
  bool takes_turns = false;             // Ranks draw a step's samples one by one, not a micro-batch at a time.
  bool short_steps_count_less = false;  // The gradient is divided by all the micro-batches that a full step has.
  bool sums_kl = false;                 // The logged KL estimate is the sum of a step's, not their mean.
  bool score_in_model = false;  // A reward model is a ...ForSequenceClassification, not a model with a value head.
  std::string metrics;          // Those to log, space-separated.
};

}  // namespace shardfit
