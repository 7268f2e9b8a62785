// What a run tells its user: the progress bar, and the log, event, picture and result files of its dialect. Rank 0
// alone has one. A value that is not finite is never written as a number, and no mean spans or stands for such a step.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/own_files.h"
#include "config/job.h"
#include "report/records.h"

namespace shardfit {

// The period of a cadence in steps, or 0 for never.
int64_t period_of(const Cadence& cadence, int64_t total_steps, int64_t steps_per_epoch);

// The logs and results that a run writes into its folder, but for pictures and events.
FileNames run_file_names(const OutputSettings& output);

// Once it is made, nothing but write_state() throws: no log is worth a run.
class RunLog {
 public:
  // Starts the clock and the logs in the output folder. With a `checkpoint`, a folder that write_state() wrote to, it
  // goes on from there: the logs hold what they held at that moment, and nothing later. Throws UserError if that
  // folder's trainer_state.json is damaged or another trainer's.
  RunLog(const Job& job, int64_t total_steps, int64_t steps_per_epoch, const Path& checkpoint = {});
  ~RunLog();

  void add_step(const StepRecord& record);  // Every step; it knows which of them are logged.
  void add_evaluation(const EvaluationRecord& record);
  // At the last step that was added. `how` is a clause.
  void add_divergence(const std::string& how, std::string_view advice);
  void add_recovery();
  void set_best(const BestCheckpoint& best);  // Call it before write_state() for that checkpoint.

  // trainer_state.json, as it stands. A checkpoint in ms-swift's layout also gets args.json and logging.jsonl.
  void write_state(const Path& folder) const;

  // Once a checkpoint has its name. It is the result in ms-swift's layout, and it outdates any results in the folder.
  void set_last_checkpoint(const Path& folder);

  // Writes the state, the result files and the plots, and prints a summary that ends with planned beside measured
  // memory. A final evaluation that add_evaluation() has not seen is logged first.
  RunOutcome finish(const RunTotals& totals);

  // For a run that ends in an error: writes the state and the plots, with `reason` as the last record, but no results.
  void fail(std::string_view reason);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardfit
