// Which rows each step trains on: the same as under the Hugging Face Trainer, except that none is repeated to fill
// an epoch's last step.
#pragma once

#include <functional>
#include <vector>

#include "config/job.h"
#include "dataset/examples.h"

namespace shardfit {

class StepSchedule {
 public:
  // Throws UserError if the settings leave no step.
  StepSchedule(const BatchSettings& settings, int64_t rows, int ranks);
  // rows_of() needs this one where samples are grouped by length. The lists must outlive the object.
  StepSchedule(const BatchSettings& settings, const std::vector<RowSize>& sizes, const Examples& examples, int ranks);

  int64_t total_steps() const { return total_steps_; }
  int64_t steps_per_epoch() const { return steps_per_epoch_; }
  int64_t rows_per_step() const { return rows_per_step_; }  // Of a full step, on all ranks together.

  // The rows of a step, counted from 0. Keeps one epoch's order, so steps are best asked for in turn.
  std::vector<int64_t> rows_of(int64_t step);

  // The Trainer's fractional epoch once that many steps are done.
  double epoch_after(int64_t steps_done) const;

 private:
  void group_by_length();

  std::function<int64_t(int64_t)> tokens_of_;  // A sample.
  BatchSettings settings_;
  int64_t rows_;  // With drop_uneven, without the last ones that do not divide among the ranks.
  int ranks_;
  int64_t rows_per_step_ = 0;
  int64_t rows_per_epoch_ = 0;  // Fewer than rows_ with drop_last.
  int64_t steps_per_epoch_ = 0;
  int64_t total_steps_ = 0;
  int64_t shuffled_epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace shardfit
