// The loop: steps, evaluation, checkpoints, and the guard against values that are not finite.
#pragma once

#include <deque>
#include <optional>

#include "config/schedule.h"
#include "data/steps.h"
#include "report/run_log.h"
#include "train/rank.h"

namespace shardfit {

class Trainer {
 public:
  // The arguments outlive the object.
  Trainer(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives);

  // From the base model's files to the saved result.
  void run();

 private:
  void train_step(int64_t step);
  void guard(int64_t step, const RowList& rows, const StepRecord& record);
  bool due(const Cadence& cadence, int64_t step) const;
  EvaluationRecord evaluate(int64_t step);
  void save_checkpoint(int64_t step);
  Bytes planned_peak(int rank) const;

  const PreparedJob& prepared_;
  const Plan& plan_;
  const bool leader_;
  StepSchedule steps_;
  LearningRateSchedule learning_rate_;
  Rank rank_;
  std::optional<RunLog> log_;  // The leader's.
  RunTotals totals_;
  int64_t skipped_in_a_row_ = 0;
  std::deque<Path> checkpoints_;  // Those of this run, oldest first.
};

}  // namespace shardfit
