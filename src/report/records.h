// What the trainer knows of a step, an evaluation and a whole run.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace shardfit {

struct StepRecord {
  int64_t step = 0;  // From 1.
  double epoch = 0;
  double loss = 0;       // Per target.
  double grad_norm = 0;  // Before clipping, and without the loss scale.
  double learning_rate = 0;
  bool skipped = false;  // The loss or the gradient was not finite, so the weights stayed as they were.
  int64_t rows = 0;      // On all ranks.
  int64_t tokens = 0;
  double flops = 0;
  Bytes memory;             // This rank's measured peak so far.
  double loss_scale = 0;    // That this step was computed under. 0: the job has none.
  std::string skip_reason;  // A clause, such as "the gradient overflowed". Empty: it is worked out from the numbers.
  std::map<std::string, double>
      metrics;  // Further ones, by their names in the log. Steps may differ in which they have.
};

struct EvaluationRecord {
  int64_t step = 0;
  double epoch = 0;
  double loss = 0;  // Per target; may be non-finite.
  int64_t rows = 0;
  double seconds = 0;
  std::map<std::string, double> metrics;  // Further ones, by their names in the log without "eval_".
};

struct BestCheckpoint {
  double metric = 0;
  int64_t step = 0;
  Path folder;
};

// Where one rank's time went. The phases do not overlap; what they leave of the run's time is shown as "other".
struct PhaseSeconds {
  double forward = 0;
  double backward = 0;  // Recomputation included.
  double update = 0;
  double waiting_for_ranks = 0;
  double waiting_for_copies = 0;
};

// Of the steps since the start or, after a resume, since the checkpoint. The lists have an entry for each rank.
struct RunTotals {
  double seconds = 0;  // From the start of the first step to the end of the last.
  std::vector<int64_t> rank_tokens;
  std::vector<double> rank_busy_seconds;  // In which its compute stream was at work.
  std::vector<Bytes> planned_peaks;
  std::vector<Bytes> measured_peaks;
  std::optional<EvaluationRecord> final_evaluation;
  std::vector<PhaseSeconds> phases;     // Empty if they were not measured.
  std::optional<double> share_of_peak;  // The steps' FLOP per second over the devices' peak.
  bool peak_is_assumed = false;         // The share may then exceed 1.
  std::string stopped_early;            // Why, as a clause: "it got SIGTERM". Empty if the last step was reached.
  std::string diverged;                 // How, as a clause. Empty if it has not, or has recovered.
};

// What a finished run came to, resumed parts included.
struct RunOutcome {
  int64_t steps = 0;
  int64_t skipped_steps = 0;
  double epochs = 0;
  int64_t tokens = 0;
  std::optional<double> train_loss;  // The mean of the steps that were not skipped.
  std::optional<EvaluationRecord> evaluation;
  std::optional<BestCheckpoint> best;
  std::string stopped_early;
  std::string diverged;
  int64_t result_step = 0;  // Whose weights the result has.
};

}  // namespace shardfit
