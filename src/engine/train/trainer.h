// The loop: steps, evaluations and checkpoints, from a fresh start or a checkpoint to the saved result.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint_store.h"
#include "config/schedule.h"
#include "dataset/steps.h"
#include "report/run_log.h"
#include "train/step.h"

namespace shardfit {

// A collective. Leaves the step and the epoch at 0.
EvaluationRecord timed_evaluation(Objective& objective, const Dataset& dataset);

// All ranks take every decision alike, from values that they have exchanged.
class Trainer {
 public:
  // The arguments outlive the object.
  Trainer(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives,
          const ShareText& share);

  // Returns false if a signal stopped the run. It has then saved a checkpoint, and no result.
  bool run();

 private:
  void start();
  void start_objective(const std::optional<ResumePoint>& point);
  bool take_course(const ResumePoint& point);
  void restore(const Manifest& manifest, const Path& folder);
  bool train();
  void foresee_step();  // The next.
  void train_step();
  void watch_loss(double loss);
  void observe(const EvaluationRecord& evaluation);
  EvaluationRecord evaluate();
  void save_checkpoint(bool cut_short = false);
  void save_result();
  Path load_best();
  RunOutcome finish_log();

  bool due(const Cadence& cadence) const;
  bool evaluation_is_due() const;
  bool out_of_epochs() const;
  bool finished() const;
  bool saves_last_step() const;
  int64_t certain_saves() const;
  std::string divergence_advice() const;
  bool is_best_checkpoint() const;
  bool can_evaluate() const { return prepared_.dataset.evaluation.count() > 0; }
  void report_best();

  const PreparedJob& prepared_;
  const OutputSettings& output_;
  const Plan& plan_;
  const bool leader_;
  const ShareText share_;
  StepSchedule steps_;
  LearningRateSchedule learning_rate_;
  CheckpointStore checkpoints_;
  Rank rank_;
  const std::unique_ptr<Objective> objective_;
  Guard guard_;
  Step step_;
  std::optional<RunLog> log_;  // The leader's.

  LoopState state_;
  std::optional<EvaluationRecord> evaluation_;  // Of the weights as they are now.
  std::optional<Scored> score_;                 // That evaluation's, if the job ranks them.
  Path checkpoint_;                             // Of this step, if there is one.
  int64_t unproven_step_ = 0;                   // Of a checkpoint whose weights have given no loss yet.
  Path result_;
  int64_t result_step_ = 0;
  RunTotals totals_;
  double flops_ = 0;  // Since the start or the resume, like the totals.
};

}  // namespace shardfit
