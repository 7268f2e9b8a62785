// What a run's log says, whether shardfit, LLaMA-Factory, ms-swift or the Hugging Face Trainer wrote it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "report/curve.h"

namespace shardfit {

struct SkippedStep {
  double step = 0;
  std::string reason;
};

struct History {
  static constexpr std::size_t kMaxSkipsListed = 200;
  static constexpr std::size_t kMaxCurves = 64;

  // By the Trainer's names: loss, grad_norm, learning_rate, loss_scale, eval_loss and the evaluation's metrics.
  std::map<std::string, Curve> curves;
  std::map<std::string, double> latest;  // The last value of every number in the records; NaN if it was not finite.
  std::vector<SkippedStep> skips;        // The first ones.
  int64_t skipped_steps = 0;
  double step = 0;
  std::optional<double> total_steps;
  bool ended = false;  // The log has its closing record.
  std::string stopped_early;
  std::string failed;
  std::vector<std::string> warnings;
};

// Reads a trainer_state.json or, if the name ends in .jsonl, a trainer_log.jsonl or logging.jsonl, whose last line may
// be half written. Takes constant memory. Throws UserError.
History read_history(const Path& file);

}  // namespace shardfit
