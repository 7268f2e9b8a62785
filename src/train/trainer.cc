#include "train/trainer.h"

#include <fmt/core.h>

#include <chrono>
#include <cmath>

#include "base/log.h"
#include "base/text.h"

namespace shardfit {
namespace {

using Clock = std::chrono::steady_clock;

// One such step may be one bad row. With this many in a row the weights are at fault, and skipping cannot help.
constexpr int64_t kMostSkippedInARow = 3;
constexpr std::size_t kRowsNamed = 8;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

}  // namespace

Trainer::Trainer(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives)
    : prepared_(prepared),
      plan_(plan),
      leader_(collectives.rank() == 0),
      steps_(prepared.job.batch, prepared.dataset.train_examples.count(prepared.dataset.train.count()),
             collectives.size()),
      learning_rate_(prepared.job.schedule, prepared.job.optimizer.learning_rate, steps_.total_steps()),
      rank_(prepared, plan, backend, collectives) {
  totals_.rank_tokens.resize(collectives.size());
  for (int rank = 0; rank < collectives.size(); ++rank) totals_.planned_peaks.push_back(planned_peak(rank));
}

// What the measured peak is a figure of: a GPU's memory, or on a CPU the whole process.
Bytes Trainer::planned_peak(int rank) const {
  const RankPlan& planned = plan_.ranks[rank];
  return plan_.hardware.kind == DeviceKind::kCpu ? planned.device + planned.host : planned.device;
}

void Trainer::run() {
  const OutputSettings& output = prepared_.job.output;
  const int64_t last_step = steps_.total_steps();
  rank_.load();
  rank_.wait_for_all();
  if (leader_) log_.emplace(prepared_.job, last_step, steps_.steps_per_epoch());

  const Clock::time_point start = Clock::now();
  std::optional<EvaluationRecord> evaluation;
  for (int64_t step = 1; step <= last_step; ++step) {
    train_step(step);
    if (step == last_step) {
      rank_.wait_for_all();
      totals_.seconds = seconds_since(start);
    }
    evaluation.reset();
    if (due(output.evaluate, step) && prepared_.dataset.evaluation.count() > 0) {
      evaluation = evaluate(step);
      learning_rate_.observe_evaluation(evaluation->loss);
      if (log_) log_->add_evaluation(*evaluation);
    }
    const bool last_is_saved = output.save.unit != Cadence::Unit::kNever || output.result_in_checkpoint;
    if (due(output.save, step) || (step == last_step && last_is_saved)) {
      save_checkpoint(step);
    }
  }

  if (!output.result_in_checkpoint) rank_.save(output.dir);
  if (output.evaluate_at_end && prepared_.dataset.evaluation.count() > 0) {
    totals_.final_evaluation = evaluation ? *evaluation : evaluate(last_step);
  }
  const StepSums::Totals ranks = rank_.wait_for_all();
  totals_.measured_peaks = ranks.peaks;
  totals_.rank_busy_seconds = ranks.busy_seconds;
  if (log_) log_->finish(totals_);
}

void Trainer::train_step(int64_t step) {
  const RowList rows = steps_.rows_of(step - 1);
  const Measured outcome = rank_.objective().compute_gradient(rows, step);
  StepRecord record{.step = step,
                    .epoch = steps_.epoch_after(step),
                    .loss = outcome.loss,
                    .grad_norm = outcome.gradient_norm,
                    .learning_rate = learning_rate_.rate(rank_.updates()),
                    .rows = std::ssize(rows),
                    .flops = outcome.flops,
                    .memory = rank_.measured_peak()};
  // All ranks hold the same two numbers, so all decide alike.
  record.skipped = !std::isfinite(record.loss) || !std::isfinite(record.grad_norm);
  if (!record.skipped) rank_.update(record.learning_rate, record.grad_norm);

  for (std::size_t rank = 0; rank < outcome.rank_tokens.size(); ++rank) {
    totals_.rank_tokens[rank] += outcome.rank_tokens[rank];
    record.tokens += outcome.rank_tokens[rank];
  }
  if (log_) log_->add_step(record);
  guard(step, prepared_.dataset.train_examples.flatten(rows), record);
}

void Trainer::guard(int64_t step, const RowList& rows, const StepRecord& record) {
  skipped_in_a_row_ = record.skipped ? skipped_in_a_row_ + 1 : 0;
  const bool nothing_learned = step == steps_.total_steps() && rank_.updates() == 0;
  if (skipped_in_a_row_ < kMostSkippedInARow && !nothing_learned) return;

  if (log_) log_->write_state(prepared_.job.output.dir);
  rank_.wait_for_all();  // The first rank to fail ends the others, so the log must be complete by then.
  std::vector<std::string> origins;
  for (std::size_t i = 0; i < std::min(rows.size(), kRowsNamed); ++i) {
    origins.push_back(prepared_.dataset.train.origin(rows[i]));
  }
  throw RunError(fmt::format(
      "the {} was not finite in {} in a row, up to step {}, so the run stops without a result. That step's rows: {}{}. "
      "{}",
      std::isfinite(record.loss) ? "gradient" : "loss", counted(skipped_in_a_row_, "step"), step, join(origins),
      rows.size() > kRowsNamed ? " and more" : "",
      rank_.updates() == 0 ? "No update had been made, so check the model's weights."
                           : "Lower learning_rate, or add warm-up."));
}

bool Trainer::due(const Cadence& cadence, int64_t step) const {
  const int64_t period = period_of(cadence, steps_.total_steps(), steps_.steps_per_epoch());
  return period > 0 && step % period == 0;
}

EvaluationRecord Trainer::evaluate(int64_t step) {
  const Clock::time_point start = Clock::now();
  const Dataset& dataset = prepared_.dataset;
  const Measured outcome = rank_.objective().evaluate();
  return {.step = step,
          .epoch = steps_.epoch_after(step),
          .loss = outcome.loss,
          .rows = dataset.evaluation_examples.count(dataset.evaluation.count()),
          .seconds = seconds_since(start),
          .metrics = outcome.metrics};
}

void Trainer::save_checkpoint(int64_t step) {
  const OutputSettings& output = prepared_.job.output;
  const Path folder = output.dir / fmt::format("checkpoint-{}", step);
  rank_.save(folder);
  if (!log_) return;
  log_->write_state(folder);
  checkpoints_.push_back(folder);
  if (output.save_total_limit > 0 && std::ssize(checkpoints_) > output.save_total_limit) {
    std::error_code error;
    std::filesystem::remove_all(checkpoints_.front(), error);
    if (error) log_warning(fmt::format("{}: cannot be removed: {}.", checkpoints_.front().string(), error.message()));
    checkpoints_.pop_front();
  }
}

}  // namespace shardfit
