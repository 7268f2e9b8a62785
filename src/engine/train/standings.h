// Ranks a run's evaluations, for the best checkpoint and for early stopping.
#pragma once

#include <cmath>
#include <optional>

#include "checkpoint/manifest.h"

namespace shardfit {

// A value that is not finite is never the better one.
inline bool beats(double value, const std::optional<Scored>& best, const OutputSettings& output) {
  return std::isfinite(value) && (!best || (output.greater_is_better ? value > best->value : value < best->value));
}

inline void add_score(Standings& standings, const Scored& score, const OutputSettings& output) {
  ++standings.evaluations_since_best;
  if (!beats(score.value, standings.best, output)) return;
  standings.best = score;
  standings.evaluations_since_best = 0;
}

inline bool out_of_patience(const Standings& standings, const OutputSettings& output) {
  return output.early_stopping_patience > 0 && standings.evaluations_since_best >= output.early_stopping_patience;
}

}  // namespace shardfit
