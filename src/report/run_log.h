// What a run tells its user: the progress bar, and the log and result files of its dialect. Rank 0 alone has one.
// A value that is not finite is never written as a number.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "config/job.h"

namespace shardfit {

struct StepRecord {
  int64_t step = 0;  // From 1.
  double epoch = 0;
  double loss = 0;       // Per target.
  double grad_norm = 0;  // Before clipping.
  double learning_rate = 0;
  bool skipped = false;  // The loss or the gradient was not finite, so the weights stayed as they were.
  int64_t rows = 0;      // On all ranks.
  int64_t tokens = 0;
  double flops = 0;
  Bytes memory;  // This rank's measured peak so far.
};

struct EvaluationRecord {
  int64_t step = 0;
  double epoch = 0;
  double loss = 0;  // Per target; may be non-finite.
  int64_t rows = 0;
  double seconds = 0;
  std::map<std::string, double> metrics;  // Further ones, by their names in the log without "eval_".
};

// The lists have an entry for each rank.
struct RunTotals {
  double seconds = 0;  // From the start of the first step to the end of the last.
  std::vector<int64_t> rank_tokens;
  std::vector<double> rank_busy_seconds;  // In which its compute stream was at work.
  std::vector<Bytes> planned_peaks;
  std::vector<Bytes> measured_peaks;
  std::optional<EvaluationRecord> final_evaluation;
};

// The period of a cadence in steps, or 0 for never.
int64_t period_of(const Cadence& cadence, int64_t total_steps, int64_t steps_per_epoch);

class RunLog {
 public:
  // Starts the clock and an empty trainer_log.jsonl in the output folder.
  RunLog(const Job& job, int64_t total_steps, int64_t steps_per_epoch);
  ~RunLog();

  void add_step(const StepRecord& record);  // Every step; it knows which of them are logged.
  void add_evaluation(const EvaluationRecord& record);

  // trainer_state.json, as it stands. A checkpoint in ms-swift's layout also gets args.json and logging.jsonl.
  void write_state(const Path& folder) const;

  // Writes the state and the result files, and prints a summary that ends with planned beside measured memory.
  // A final evaluation that add_evaluation() has not seen is logged first.
  void finish(const RunTotals& totals);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
