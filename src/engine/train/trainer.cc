#include "train/trainer.h"

#include <fmt/core.h>

#include <chrono>
#include <cmath>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/checkpoint_folders.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/resume.h"
#include "launch/failure.h"
#include "launch/signals.h"
#include "report/model_card.h"
#include "train/diagnosis.h"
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
      steps_(prepared_.job.batch, prepared_.dataset.train.sizes(), prepared_.dataset.train_examples,
             collectives.size()),
      learning_rate_(prepared_.job.schedule, prepared_.job.optimizer.learning_rate, steps_.total_steps()),
      checkpoints_(prepared, plan, collectives.rank(), share),
      rank_(prepared_, plan, backend, collectives),
      objective_(make_objective(rank_.parts())),
      guard_(prepared.job.loss_scale, plan.placement.compute),
      step_(rank_, *objective_, guard_) {
  state_.standings.metric = output_.best_metric;
  totals_.rank_tokens.resize(collectives.size());
  for (const RankPlan& rank : plan.ranks) totals_.planned_peaks.push_back(planned_peak(plan, rank));
}

bool Trainer::run() {
  start();
  if (output_.evaluate_at_start && can_evaluate() && state_.step == 0) {
    const EvaluationRecord untrained = evaluate();  // It is logged, and takes no part in any decision.
    if (log_) log_->add_evaluation(untrained);
  }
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

  if (state_.step < steps_.total_steps() && out_of_epochs()) {
    totals_.stopped_early = fmt::format("max_epochs is {}", output_.most_epochs);
  } else if (state_.step < steps_.total_steps()) {
    totals_.stopped_early = fmt::format("eval_{} did not improve in {}", output_.best_metric,
                                        counted(state_.standings.evaluations_since_best, "evaluation"));
  }
  save_result();
  if (output_.evaluate_at_end && can_evaluate()) totals_.final_evaluation = evaluation_ ? *evaluation_ : evaluate();
  RunOutcome outcome = finish_log();
  outcome.result_step = result_step_;
  if (leader_) write_model_card(result_, model_card(prepared_, plan_, outcome, checkpoints_.provenance(state_.step)));
  return true;
}

void Trainer::start() {
  const std::optional<ResumePoint> point = checkpoints_.find_resume_point();
  const bool goes_on = point && take_course(*point);
  checkpoints_.make_room(certain_saves());
  start_objective(goes_on ? point : std::nullopt);
  if (goes_on && point->manifest && point->manifest->holds_optimizer()) {
    rank_.load_state(point->folder, *point->manifest, point->weights);
  } else if (point) {
    rank_.load(point->weights, point->manifest ? prepared_.weights : point->weights);
  } else {
    rank_.load(prepared_.weights, prepared_.weights);
  }
  rank_.wait_for_all();
  if (leader_)
    log_.emplace(prepared_.job, steps_.total_steps(), steps_.steps_per_epoch(), goes_on ? point->folder : Path());
  report_best();

  defer_signals();
  rank_.sums().poll_flags(requested_flags);
  share_("");  // Once a step can be seen, every rank defers its signals.
}

// The time that it takes counts as training.
void Trainer::start_objective(const std::optional<ResumePoint>& point) {
  std::optional<Clock::time_point> loaded;
  const auto load_reference = [&] {
    if (point && point->manifest && stands_for_base(prepared_.model_folder, point->manifest->fingerprint)) {
      throw UserError(
          fmt::format("{} lacks the reference model's scores of some of this job's samples, and {} is not "
                      "the model that its run began with. Name that one as the model.",
                      point->folder.string(), prepared_.model_folder.string()));
    }
    const WeightIndex& weights = prepared_.reference ? *prepared_.reference : prepared_.weights;
    rank_.load(weights, weights);
    loaded = Clock::now();
  };
  const Range left = Range{0, finished() ? 0 : steps_.total_steps() - state_.step}.shifted(state_.data_step);
  objective_->start({steps_, left, point ? point->folder : Path(), load_reference});
  if (loaded) totals_.seconds = seconds_since(*loaded);
}

// Returns whether the run goes on from the checkpoint's step, and does not only take its weights.
bool Trainer::take_course(const ResumePoint& point) {
  const std::string folder = point.folder;
  const auto say = [this](void (*log)(std::string_view), const std::string& text) {
    if (leader_) log(text);
  };
  if (!point.manifest) {
    say(log_warning, fmt::format("{} is another trainer's checkpoint, so only its weights are taken. The run starts at "
                                 "step 1, with a new optimizer, schedule and pass over the data.",
                                 folder));
    return false;
  }
  if (takes_weights_only(prepared_.job.resume)) {
    say(log_note, fmt::format("only the weights of {} are taken, and the run starts at step 1.", folder));
    return false;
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
  if (!manifest.holds_optimizer()) {
    say(log_warning,
        fmt::format("{}, so the optimizer state starts again from zero. The step, the schedule and the place in "
                    "the data go on.",
                    prepared_.job.resume.only_model ? "resume_only_model is set"
                                                    : "it was saved without the optimizer's state"));
  }
  return true;
}

void Trainer::restore(const Manifest& manifest, const Path& folder) {
  state_ = manifest.state;
  checkpoint_ = folder;
  unproven_step_ = state_.step;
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
  const double before = totals_.seconds;
  foresee_step();
  while (!finished()) {
    train_step();
    const bool last = state_.step == steps_.total_steps() || out_of_epochs();
    if (last) rank_.wait_for_all();
    totals_.seconds = before + seconds_since(start);

    // The last step competes for the best, whatever the cadence.
    if (can_evaluate() && (evaluation_is_due() || (last && output_.load_best_at_end))) observe(evaluate());
    const std::uint32_t flags = rank_.sums().take_flags();
    const bool stops = (flags & kStopFlag) != 0 && !finished();
    const bool asked = stops || (flags & kSaveFlag) != 0;
    if (asked || due(output_.save) || (finished() && saves_last_step()) ||
        ((output_.load_best_at_end || output_.save_best) && is_best_checkpoint())) {
      save_checkpoint(/*cut_short=*/stops && !due(output_.save));
    }
    if (asked && leader_) log_line(fmt::format("Saved {}.", checkpoint_.string()));
    if (stops) return false;
  }
  return true;
}

void Trainer::foresee_step() {
  if (prepared_.spec.reads_images && !finished())
    objective_->foresee(steps_.rows_of(state_.data_step), state_.step + 1);
}

void Trainer::train_step() {
  const int64_t step = ++state_.step;
  const RowList rows = steps_.rows_of(state_.data_step++);
  foresee_step();
  evaluation_.reset();
  score_.reset();
  checkpoint_.clear();

  const double learning_rate = learning_rate_.rate(state_.updates);
  const auto [measured, verdict] = step_.run(rows, step, learning_rate);
  if (!verdict.skips()) ++state_.updates;
  if (step == 1 && leader_) objective_->judge_first_loss(measured.loss);
  StepRecord record{.step = step,
                    .epoch = steps_.epoch_after(state_.data_step),
                    .loss = measured.loss,
                    .grad_norm = measured.gradient_norm,
                    .learning_rate = learning_rate,
                    .skipped = verdict.skips(),
                    .rows = std::ssize(rows),
                    .flops = measured.flops,
                    .memory = rank_.measured_peak(),
                    .loss_scale = verdict.loss_scale,
                    .skip_reason = verdict.skip_reason,
                    .metrics = measured.metrics};
  flops_ += measured.flops;
  for (std::size_t rank = 0; rank < measured.rank_tokens.size(); ++rank) {
    totals_.rank_tokens[rank] += measured.rank_tokens[rank];
    record.tokens += measured.rank_tokens[rank];
  }
  if (log_) log_->add_step(record);
  if (const std::optional<double> watched = measured.watched; watched && !record.skipped) watch_loss(*watched);
  if (guard_.gives_up() || (step == steps_.total_steps() && state_.updates == 0)) {
    const std::string cause = diagnose(rank_, step_, rows, guard_.last_step(step, state_.updates));
    if (log_) log_->fail(cause);
    rank_.wait_for_all();  // The first rank to fail ends the others, so the log must be complete by then.
    throw FinalError(cause);
  }
}

// A checkpoint is known to be sound only by the next loss, since the last update before it may have ruined the weights.
void Trainer::watch_loss(double loss) {
  LossTrend& trend = state_.trend;
  const bool had_diverged = trend.has_diverged();
  trend.add(state_.step, loss, objective_->least_rise());
  if (const int64_t saved = std::exchange(unproven_step_, 0); saved > 0 && trend.is_steady()) {
    state_.sound_step = saved;
    checkpoints_.prune(state_);
  }
  if (!log_ || trend.has_diverged() == had_diverged) return;
  if (had_diverged) {
    log_->add_recovery();
  } else {
    log_->add_divergence(trend.describe(objective_->watched_name()), divergence_advice());
  }
}

std::string Trainer::divergence_advice() const {
  const Path sound = checkpoint_folder(output_.dir, state_.sound_step);
  if (!is_own_checkpoint(sound)) return "Unless it recovers, start again with a lower learning_rate.";
  return fmt::format(
      "{} is from before that, and is kept. Unless the run recovers, resume it with a lower learning_rate.",
      sound.string());
}

EvaluationRecord timed_evaluation(Objective& objective, const Dataset& dataset) {
  const Clock::time_point start = Clock::now();
  const Evaluated outcome = objective.evaluate();
  return {.loss = outcome.loss,
          .rows = dataset.evaluation_examples.count(dataset.evaluation.count()),
          .seconds = seconds_since(start),
          .metrics = outcome.metrics};
}

EvaluationRecord Trainer::evaluate() {
  EvaluationRecord record = timed_evaluation(*objective_, prepared_.dataset);
  record.step = state_.step;
  record.epoch = steps_.epoch_after(state_.data_step);
  return record;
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

void Trainer::save_checkpoint(bool cut_short) {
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

  checkpoint_ = checkpoints_.save(state_,
                                  {.model = [this](const Path& folder) { rank_.save_model(folder); },
                                   .state = [this](const Path& folder) { return rank_.save_state(folder); },
                                   .log = [this](const Path& folder) { log_.value().write_state(folder); },
                                   .others = [this](const Path& folder) { return objective_->save(folder); }},
                                  cut_short);
  unproven_step_ = state_.step;
  if (log_) log_->set_last_checkpoint(checkpoint_);
}

void Trainer::save_result() {
  // A finished run that was resumed into a new folder has saved nothing there yet.
  if (output_.result_in_checkpoint && checkpoint_ == prepared_.job.resume.folder &&
      !continues_in_place(prepared_.job)) {
    save_checkpoint();
  }
  if (!checkpoint_.empty()) {
    if (!state_.trend.has_diverged()) state_.sound_step = 0;  // No further loss will show more.
    checkpoints_.prune(state_);
  }
  const Path best = output_.load_best_at_end ? load_best() : Path();
  result_step_ = best.empty() ? state_.step : state_.standings.best_checkpoint.value_or(Scored{}).step;
  if (output_.result_in_checkpoint) {
    result_ = best.empty() ? checkpoint_ : best;
  } else {
    result_ = output_.dir;
    if (leader_) show_status("Saving " + result_.string());
    rank_.save_model(result_);
  }
  checkpoints_.result_is_saved();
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
  if (state_.trend.has_diverged()) totals_.diverged = state_.trend.describe(objective_->watched_name());
  totals_.peak_is_assumed = !peak_is_known(plan_);
  return log_ ? log_->finish(totals_) : RunOutcome();
}

bool Trainer::due(const Cadence& cadence) const {
  const int64_t period = period_of(cadence, steps_.total_steps(), steps_.steps_per_epoch());
  return period > 0 && (cadence.unit == Cadence::Unit::kEpoch ? state_.data_step : state_.step) % period == 0;
}

bool Trainer::evaluation_is_due() const {
  const bool by_epoch = output_.evaluate.unit == Cadence::Unit::kEpoch;
  const double done = by_epoch ? steps_.epoch_after(state_.data_step) : static_cast<double>(state_.step);
  return due(output_.evaluate) && done >= output_.evaluation_delay;
}

bool Trainer::out_of_epochs() const {
  return output_.most_epochs > 0 && state_.data_step / steps_.steps_per_epoch() >= output_.most_epochs;
}

bool Trainer::finished() const {
  return state_.step >= steps_.total_steps() || out_of_epochs() || out_of_patience(state_.standings, output_);
}

bool Trainer::saves_last_step() const {
  return output_.save.unit != Cadence::Unit::kNever || output_.result_in_checkpoint;
}

// The checkpoints that the run will save, whatever its evaluations show.
int64_t Trainer::certain_saves() const {
  if (finished() || !(saves_last_step() || output_.load_best_at_end)) return 0;
  const int64_t period = period_of(output_.save, steps_.total_steps(), steps_.steps_per_epoch());
  if (period == 0 || output_.early_stopping_patience > 0 || output_.most_epochs > 0) return 1;
  return ceil_div(steps_.total_steps(), period) - state_.step / period;
}

bool Trainer::is_best_checkpoint() const {
  return score_ && beats(score_->value, state_.standings.best_checkpoint, output_);
}

void Trainer::report_best() {
  const std::optional<Scored>& best = state_.standings.best_checkpoint;
  if (log_ && best) log_->set_best({best->value, best->step, state_.standings.best_folder});
}

}  // namespace shardfit
