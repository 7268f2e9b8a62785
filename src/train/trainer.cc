#include "train/trainer.h"

#include <fmt/core.h>

#include <chrono>
#include <cmath>

#include "base/log.h"
#include "base/text.h"
#include "launch/failure.h"
#include "launch/signals.h"
#include "output/checkpoint_folders.h"
#include "output/output_folder.h"
#include "output/resume.h"
#include "report/model_card.h"
#include "train/standings.h"

namespace shardfit {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::uint32_t kStopFlag = 1;
constexpr std::uint32_t kSaveFlag = 2;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

std::uint32_t requested_flags() {
  const Requests requests = take_requests();
  return (requests.stop ? kStopFlag : 0) | (requests.save ? kSaveFlag : 0);
}

// What the measured peak is a figure of: a GPU's memory, or on a CPU the whole process.
Bytes planned_peak(const Plan& plan, const RankPlan& rank) {
  return plan.hardware.kind == DeviceKind::kCpu ? rank.device + rank.host : rank.device;
}

// Beside the checkpoint that names it, unless an earlier resume went on in another folder.
Path best_folder_of(const Standings& standings, const Path& checkpoint) {
  if (!standings.best_checkpoint) return {};
  const Path beside = checkpoint_folder(checkpoint.parent_path(), standings.best_checkpoint->step);
  return is_own_checkpoint(beside) ? std::filesystem::absolute(beside) : Path(standings.best_folder);
}

}  // namespace

Trainer::Trainer(const PreparedJob& prepared, const Plan& plan, Backend& backend, Collectives& collectives,
                 const ShareText& share)
    : prepared_(prepared),
      output_(prepared_.job.output),
      plan_(plan),
      leader_(collectives.rank() == 0),
      share_(share),
      steps_(prepared_.job.batch, prepared_.dataset.train_examples.count(prepared_.dataset.train.count()),
             collectives.size()),
      learning_rate_(prepared_.job.schedule, prepared_.job.optimizer.learning_rate, steps_.total_steps()),
      checkpoints_(prepared, plan, collectives.rank(), share),
      rank_(prepared_, plan, backend, collectives),
      guard_(rank_.objective()) {
  state_.standings.metric = output_.best_metric;
  totals_.rank_tokens.resize(collectives.size());
  for (const RankPlan& rank : plan.ranks) totals_.planned_peaks.push_back(planned_peak(plan, rank));
}

bool Trainer::run() {
  start();
  if (!train()) {
    totals_.stopped_early = "a signal asked it to";
    finish_log();
    if (!leader_) return false;
    log_line(fmt::format("To go on, run the job again with resume_from_checkpoint set to {}", checkpoint_.string()));
    if (holds_result(output_.dir)) {
      log_warning(fmt::format("the model in {} is still an earlier run's.", output_.dir.string()));
    }
    return false;
  }

  if (state_.step < steps_.total_steps()) {
    totals_.stopped_early = fmt::format("eval_{} did not improve in {}", output_.best_metric,
                                        counted(state_.standings.evaluations_since_best, "evaluation"));
  }
  save_result();
  if (output_.evaluate_at_end && can_evaluate()) totals_.final_evaluation = evaluation_ ? *evaluation_ : evaluate();
  const RunOutcome outcome = finish_log();
  if (leader_) write_model_card(result_, model_card(prepared_.job, plan_, outcome));
  return true;
}

// Nothing in the output folder is removed until the weights have loaded.
void Trainer::start() {
  Path earlier_log;
  if (const std::optional<ResumePoint> point = checkpoints_.find_resume_point()) {
    earlier_log = resume(*point);
  } else {
    rank_.load(prepared_.weights, prepared_.weights);
  }
  rank_.wait_for_all();
  checkpoints_.make_room((saves_last_step() || output_.load_best_at_end) && !finished());
  if (leader_) log_.emplace(prepared_.job, steps_.total_steps(), steps_.steps_per_epoch(), earlier_log);
  report_best();

  defer_signals();
  rank_.sums().poll_flags(requested_flags);
  share_("");  // Once a step can be seen, every rank defers its signals.
}

// Returns the folder whose log the run continues, if it does.
Path Trainer::resume(const ResumePoint& point) {
  const std::string folder = point.folder;
  const auto say = [this](void (*log)(std::string_view), const std::string& text) {
    if (leader_) log(text);
  };
  if (!point.manifest) {
    say(log_warning, fmt::format("{} is another trainer's checkpoint, so only its weights are taken. The run starts at "
                                 "step 1, with a new optimizer, schedule and pass over the data.",
                                 folder));
    rank_.load(point.weights, point.weights);
    return {};
  }
  if (takes_weights_only(prepared_.job.resume)) {
    say(log_note, fmt::format("only the weights of {} are taken, and the run starts at step 1.", folder));
    rank_.load(point.weights, prepared_.weights);
    return {};
  }

  const Manifest& manifest = *point.manifest;
  if (manifest.state.step > steps_.total_steps()) {
    throw UserError(
        fmt::format("{} is past the end of this job, which has {}. Raise max_steps or num_train_epochs, or "
                    "start afresh in another output_dir.",
                    folder, counted(steps_.total_steps(), "step")));
  }
  restore(manifest, point.folder);
  say(log_line, fmt::format("Resuming from {}, after step {} of {}.{}", folder, with_commas(state_.step),
                            with_commas(steps_.total_steps()), finished() ? " No step is left to train." : ""));
  if (manifest.holds_optimizer()) {
    rank_.load_state(point.folder, manifest, point.weights);
  } else {
    say(log_warning, fmt::format("{}, so Adam's moments start again from zero. The step, the schedule and the place in "
                                 "the data go on.",
                                 prepared_.job.resume.only_model ? "resume_only_model is set"
                                                                 : "it was saved without the optimizer's state"));
    rank_.load(point.weights, prepared_.weights);
  }
  return point.folder;
}

void Trainer::restore(const Manifest& manifest, const Path& folder) {
  state_ = manifest.state;
  checkpoint_ = folder;
  // As the Trainer does: the epoch starts again.
  if (!keeps_data_position(prepared_.job.resume)) state_.data_step = round_down(state_.step, steps_.steps_per_epoch());
  if (manifest.placement.compute == prepared_.job.compute) {
    guard_.restore({{state_.loss_scale, state_.hysteresis, state_.good_steps}, state_.failures});
  }
  for (const double loss : state_.plateau_losses) learning_rate_.observe_evaluation(loss);
  if (state_.standings.metric != output_.best_metric) state_.standings = {.metric = output_.best_metric};
  state_.standings.best_folder = best_folder_of(state_.standings, folder);
}

// Returns false if a signal stopped it.
bool Trainer::train() {
  const Clock::time_point start = Clock::now();
  while (!finished()) {
    train_step();
    const bool last = state_.step == steps_.total_steps();
    if (last) rank_.wait_for_all();
    totals_.seconds = seconds_since(start);

    // The last step competes for the best, whatever the cadence.
    if (can_evaluate() && (due(output_.evaluate) || (last && output_.load_best_at_end))) observe(evaluate());
    const std::uint32_t flags = rank_.sums().take_flags();
    const bool stops = (flags & kStopFlag) != 0 && !finished();
    const bool asked = stops || (flags & kSaveFlag) != 0;
    if (asked || due(output_.save) || (finished() && saves_last_step()) ||
        (output_.load_best_at_end && is_best_checkpoint())) {
      save_checkpoint();
    }
    if (asked && leader_) log_line(fmt::format("Saved {}.", checkpoint_.string()));
    if (stops) return false;
  }
  return true;
}

void Trainer::train_step() {
  const int64_t step = ++state_.step;
  const RowList rows = steps_.rows_of(state_.data_step++);
  evaluation_.reset();
  score_.reset();
  checkpoint_.clear();

  rank_.timeline().begin_step(step);
  const Guard::Step outcome = guard_.compute_gradient(rows, step);
  const Measured& measured = outcome.measured;
  StepRecord record{.step = step,
                    .epoch = steps_.epoch_after(state_.data_step),
                    .loss = measured.loss,
                    .grad_norm = measured.gradient_norm,
                    .learning_rate = learning_rate_.rate(state_.updates),
                    .skipped = outcome.skipped(),
                    .rows = std::ssize(rows),
                    .flops = measured.flops,
                    .memory = rank_.measured_peak(),
                    .loss_scale = outcome.loss_scale,
                    .skip_reason = outcome.skip_reason};
  if (!record.skipped) {
    rank_.optimizer().update(record.learning_rate, record.grad_norm, measured.gradient_scale);
    ++state_.updates;
  }
  rank_.timeline().end_step();

  flops_ += measured.flops;
  for (std::size_t rank = 0; rank < measured.rank_tokens.size(); ++rank) {
    totals_.rank_tokens[rank] += measured.rank_tokens[rank];
    record.tokens += measured.rank_tokens[rank];
  }
  if (log_) log_->add_step(record);
  if (guard_.gives_up() || (step == steps_.total_steps() && state_.updates == 0)) {
    const std::string cause = guard_.diagnose(rows, step, state_.updates);
    if (log_) log_->fail(cause);
    rank_.wait_for_all();  // The first rank to fail ends the others, so the log must be complete by then.
    throw FinalError(cause);
  }
}

EvaluationRecord Trainer::evaluate() {
  const Clock::time_point start = Clock::now();
  const Dataset& dataset = prepared_.dataset;
  const Measured outcome = rank_.objective().evaluate();
  return {.step = state_.step,
          .epoch = steps_.epoch_after(state_.data_step),
          .loss = outcome.loss,
          .rows = dataset.evaluation_examples.count(dataset.evaluation.count()),
          .seconds = seconds_since(start),
          .metrics = outcome.metrics};
}

void Trainer::observe(const EvaluationRecord& evaluation) {
  evaluation_ = evaluation;
  if (log_) log_->add_evaluation(evaluation);
  learning_rate_.observe_evaluation(evaluation.loss);
  if (prepared_.job.schedule.type == "reduce_lr_on_plateau") state_.plateau_losses.push_back(evaluation.loss);
  if (output_.best_metric.empty()) return;

  double value = evaluation.loss;
  if (output_.best_metric != "loss") {  // Only rank 0 has the other metrics.
    const auto found = evaluation.metrics.find(output_.best_metric);
    const double own = found == evaluation.metrics.end() ? std::nan("") : found->second;
    value = std::strtod(share_(fmt::format("{:a}", own)).front().c_str(), nullptr);
  }
  add_score(state_.standings, score_.emplace(Scored{state_.step, value}), output_);
}

void Trainer::save_checkpoint() {
  if (is_best_checkpoint()) {
    state_.standings.best_checkpoint = score_;
    state_.standings.best_folder = std::filesystem::absolute(checkpoint_folder(output_.dir, state_.step));
    report_best();
  }
  const Guard::State guard = guard_.state();
  state_.adam_steps = rank_.optimizer().updates();
  state_.loss_scale = guard.scaler.scale;
  state_.hysteresis = guard.scaler.hysteresis;
  state_.good_steps = guard.scaler.good_steps;
  state_.failures = guard.failures;

  checkpoint_ = checkpoints_.save(state_, {.model = [this](const Path& folder) { rank_.save_model(folder); },
                                           .state = [this](const Path& folder) { return rank_.save_state(folder); },
                                           .log = [this](const Path& folder) { log_.value().write_state(folder); }});
  if (log_) log_->set_last_checkpoint(checkpoint_);
}

void Trainer::save_result() {
  // A finished run that was resumed into a new folder has saved nothing there yet.
  if (output_.result_in_checkpoint && checkpoint_ == prepared_.job.resume.folder &&
      !continues_in_place(prepared_.job)) {
    save_checkpoint();
  }
  if (!checkpoint_.empty()) checkpoints_.prune(state_);  // A run may have been killed before it had pruned.
  const Path best = output_.load_best_at_end ? load_best() : Path();
  if (output_.result_in_checkpoint) {
    result_ = best.empty() ? checkpoint_ : best;
    return;
  }
  result_ = output_.dir;
  if (leader_) show_status("Saving " + result_.string());
  rank_.save_model(result_);
}

// Returns the best checkpoint, or nothing if it cannot be had.
Path Trainer::load_best() {
  const std::optional<Scored>& best = state_.standings.best_checkpoint;
  Path folder = state_.standings.best_folder;
  const auto give_up = [this](std::string_view why) {
    if (leader_) log_warning(fmt::format("the result is the last step's model, not the best one. {}", why));
    return Path();
  };
  if (!best) return give_up(fmt::format("No evaluation gave a finite eval_{}.", output_.best_metric));
  if (best->step != state_.step) {
    WeightIndex weights;
    try {
      weights = checkpoints_.verified_weights(folder);
    } catch (const UserError& damage) {
      return give_up(damage.what());
    }
    rank_.load_trained(weights);
    evaluation_.reset();
  }
  if (leader_) {
    log_line(fmt::format("The best model is that of {}, with eval_{} {:.4f}.", folder.string(), output_.best_metric,
                         best->value));
  }
  return folder;
}

RunOutcome Trainer::finish_log() {
  const StepSums::Totals ranks = rank_.wait_for_all();
  totals_.measured_peaks = ranks.peaks;
  totals_.rank_busy_seconds = ranks.busy_seconds;
  for (const auto& [forward, backward, update, for_ranks, for_copies] : ranks.phase_seconds) {
    totals_.phases.push_back({forward, backward, update, for_ranks, for_copies});
  }
  if (totals_.seconds > 0) totals_.share_of_peak = flops_ / (totals_.seconds * peak_flops(plan_));
  totals_.peak_is_assumed = !peak_is_known(plan_);
  return log_ ? log_->finish(totals_) : RunOutcome();
}

bool Trainer::due(const Cadence& cadence) const {
  const int64_t period = period_of(cadence, steps_.total_steps(), steps_.steps_per_epoch());
  return period > 0 && (cadence.unit == Cadence::Unit::kEpoch ? state_.data_step : state_.step) % period == 0;
}

bool Trainer::finished() const {
  return state_.step >= steps_.total_steps() || out_of_patience(state_.standings, output_);
}

bool Trainer::saves_last_step() const {
  return output_.save.unit != Cadence::Unit::kNever || output_.result_in_checkpoint;
}

bool Trainer::is_best_checkpoint() const {
  return score_ && beats(score_->value, state_.standings.best_checkpoint, output_);
}

void Trainer::report_best() {
  const std::optional<Scored>& best = state_.standings.best_checkpoint;
  if (log_ && best) log_->set_best({best->value, best->step, state_.standings.best_folder});
}

}  // namespace shardfit
