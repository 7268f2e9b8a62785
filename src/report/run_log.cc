#include "report/run_log.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <list>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/events.h"
#include "base/log.h"
#include "base/text.h"
#include "report/event_file.h"
#include "report/plots.h"
#include "report/progress.h"
#include "report/python_json.h"
#include "report/run_info.h"
#include "report/run_summary.h"
#include "report/state_file.h"
#include "report/swift_log.h"
#include "report/tracker.h"
#include "report/trainer_log.h"

namespace shardfit {
namespace {

// Its keys are sorted, as in the Trainer's files, and it writes a number that is not finite as null.
using nlohmann::json;

struct MeanLoss {
  double sum = 0;
  int64_t steps = 0;

  void add(double loss) {
    sum += loss;
    ++steps;
  }
  double value() const { return sum / steps; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MeanLoss, sum, steps)

// All that the log's future depends on. A checkpoint's trainer_state.json holds it.
struct Tally {
  int64_t step = 0;
  double epoch = 0;
  int64_t tokens = 0;
  double flops = 0;
  int64_t skipped_steps = 0;
  int64_t evaluated_step = -1;
  MeanLoss window;  // The steps since the last logged or skipped one.
  std::map<std::string, MeanLoss> window_metrics;
  MeanLoss run;
  StepRecord last_good;  // Only if `run` has a step.
  std::optional<BestCheckpoint> best;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tally, step, epoch, tokens, flops, skipped_steps, evaluated_step, window, run)

// TrainerState.load_from_json refuses any key that it does not know, but takes anything as a callback's state.
json fields_of(const Tally& tally) {
  json own = tally;
  if (!tally.window_metrics.empty()) own["window_metrics"] = tally.window_metrics;
  if (const StepRecord& step = tally.last_good; tally.run.steps > 0) {
    own["last_good"] = {{"step", step.step},
                        {"epoch", step.epoch},
                        {"loss", step.loss},
                        {"grad_norm", step.grad_norm},
                        {"learning_rate", step.learning_rate},
                        {"loss_scale", step.loss_scale}};
  }
  const std::optional<BestCheckpoint>& best = tally.best;
  return {{"best_global_step", best ? json(best->step) : json()},
          {"best_metric", best ? json(best->metric) : json()},
          {"best_model_checkpoint", best ? json(best->folder.string()) : json()},
          {"epoch", tally.epoch},
          {"global_step", tally.step},
          {"num_input_tokens_seen", tally.tokens},
          {"stateful_callbacks", {{"shardfit", own}}},
          {"total_flos", tally.flops}};
}

Tally read_tally(const Path& file) {
  try {
    const json fields = read_trainer_state(file, [](const json& record) {
      std::ignore = record.at("step").get<int64_t>() + record.at("epoch").get<double>();  // Restoring needs these.
    });
    const json& own = fields.at("stateful_callbacks").at("shardfit");
    Tally tally = own;
    if (own.contains("window_metrics")) own["window_metrics"].get_to(tally.window_metrics);
    if (tally.run.steps > 0) {
      const json& step = own.at("last_good");
      tally.last_good = {.step = step.at("step"),
                         .epoch = step.at("epoch"),
                         .loss = step.at("loss"),
                         .grad_norm = step.at("grad_norm"),
                         .learning_rate = step.at("learning_rate"),
                         .loss_scale = step.at("loss_scale")};
    }
    if (fields.at("best_metric").is_number()) {
      tally.best = {fields["best_metric"], fields.at("best_global_step"),
                    fields.at("best_model_checkpoint").get<std::string>()};
    }
    return tally;
  } catch (const json::exception&) {
    throw UserError(fmt::format(
        "{}: shardfit did not write this, or it has been changed. Resume from another checkpoint.", file.string()));
  }
}

std::string reason_to_skip(const StepRecord& record) {
  if (!record.skip_reason.empty()) return record.skip_reason;
  return std::isfinite(record.loss) ? "the gradient is not finite" : "the loss is not finite";
}

void warn_unless_written(std::string_view what, const std::function<void()>& write) {
  try {
    write();
  } catch (const std::runtime_error& error) {
    log_warning(fmt::format("{} could not be written: {}", what, error.what()));
  }
}

}  // namespace

FileNames run_file_names(const OutputSettings& output) {
  FileNames names{kPlanFile,           kRunInfoFile,      TrainerLog::kName, StateFile::kName, "train_results.json",
                  "eval_results.json", "all_results.json"};
  if (!output.evaluate_at_end) std::erase(names, "eval_results.json");
  if (output.result_in_checkpoint) names.insert(names.end(), {SwiftLog::kName, SwiftLog::kArgumentsFile});
  return names;
}

int64_t period_of(const Cadence& cadence, int64_t total_steps, int64_t steps_per_epoch) {
  if (cadence.unit == Cadence::Unit::kEpoch) return steps_per_epoch;
  if (cadence.unit == Cadence::Unit::kNever || !(cadence.steps > 0)) return 0;
  return static_cast<int64_t>(cadence.steps < 1 ? std::ceil(total_steps * cadence.steps)
                                                : std::min(cadence.steps, 0x1p62));
}

struct RunLog::State {
  State(const Job& job, int64_t total, int64_t per_epoch, const Path& checkpoint)
      : output(job.output),
        rows_per_rank(job.batch.rows_per_rank),
        total_steps(total),
        steps_per_epoch(per_epoch),
        has_perplexity(job.data.traits().has_perplexity),
        tally(checkpoint.empty() ? Tally() : read_tally(checkpoint / StateFile::kName)),
        first_step(tally.step),
        state_file(output.dir),
        trainer_log(output.dir, total, checkpoint),
        progress(total) {
    publish_event(EventKind::kOutputDir, absolute(output.dir).string());
    if (output.result_in_checkpoint) {
      swift_log.emplace(output, total, checkpoint);
    } else {
      OwnFiles(output.dir).remove({SwiftLog::kName, SwiftLog::kArgumentsFile});  // They would describe this run.
    }
    if (output.tensorboard) events.emplace(output.logging_dir.empty() ? output.dir / "runs" : output.logging_dir);
    // Event files that are there already have the steps up to the checkpoint, and their true times.
    const bool events_go_on = events && events->follows_others() && !checkpoint.empty();
    if (events && !events_go_on) events->start_at(0);
    for (const TrackerSettings& tracker : output.trackers) {
      warn_unless_written("the log in " + tracker.name,
                          [&] { trackers.emplace_back(tracker, output, recorded_settings(output.dir)); });
    }
    if (!checkpoint.empty()) restore(checkpoint, events && !events_go_on);
    if (events && events_go_on) events->start_at(first_step + 1);
  }

  void restore(const Path& checkpoint, bool with_events) {
    read_trainer_state(checkpoint / StateFile::kName, [&](const json& record) {
      state_file.add(record);
      trainer_log.restore(record);
      if (swift_log) swift_log->restore(record);
      if (with_events) events->add(record);
      for (Tracker& tracker : trackers) tracker.add(record, /*restored=*/true);
    });
    last_checkpoint = absolute(checkpoint);
    progress.resume_at({tally.step, std::nullopt, tally.tokens, {}});
  }

  int64_t period(const Cadence& cadence) const { return period_of(cadence, total_steps, steps_per_epoch); }

  bool is_logged(int64_t step) const {
    const int64_t every = period(output.log);
    return (every > 0 && step % every == 0) || (step == 1 && output.log_first_step) ||
           (step == total_steps && output.log.unit == Cadence::Unit::kEpoch);  // An epoch that is cut short.
  }

  void record(int64_t step, double epoch, json entry) {
    entry["step"] = step;
    entry["epoch"] = epoch;
    state_file.add(entry);
    trainer_log.add(entry, progress, tally.tokens, memory);
    if (swift_log) swift_log->add(entry, progress, memory);
    if (events) events->add(entry);
    for (Tracker& tracker : trackers) tracker.add(entry, /*restored=*/false);
    publish_event(EventKind::kLog, json_text(entry));
  }

  void print_window() {
    const StepRecord& step = tally.last_good;
    std::string rewards;
    for (const auto& [name, label] : {std::pair{"rewards/accuracies", "accuracy"}, {"rewards/margins", "margin"}}) {
      const auto mean = tally.window_metrics.find(name);
      if (mean != tally.window_metrics.end()) rewards += fmt::format("  {} {:.3f}", label, mean->second.value());
    }
    progress.print(fmt::format("loss {:.4f}{}  grad norm {:.4g}  lr {:.2e}  epoch {:.2f}", tally.window.value(),
                               rewards, step.grad_norm, step.learning_rate, step.epoch));
  }

  void record_window() {
    const StepRecord& step = tally.last_good;
    json entry = {{"loss", tally.window.value()}, {"grad_norm", step.grad_norm}, {"learning_rate", step.learning_rate}};
    if (step.loss_scale > 0) entry["loss_scale"] = step.loss_scale;
    for (const auto& [name, mean] : tally.window_metrics) entry[name] = mean.value();
    record(step.step, step.epoch, std::move(entry));
    print_window();
    tally.window = {};
    tally.window_metrics.clear();
  }

  void record_skip(const StepRecord& step) {
    json entry = {{"skipped", true}, {"skip_reason", reason_to_skip(step)}};
    if (step.loss_scale > 0) entry["loss_scale"] = step.loss_scale;
    record(step.step, step.epoch, std::move(entry));
    progress.print("skipped: " + reason_to_skip(step));
  }

  json state_fields() const {
    json fields = fields_of(tally);
    fields.update({{"eval_steps", period(output.evaluate)},
                   {"logging_steps", period(output.log)},
                   {"max_steps", total_steps},
                   {"num_train_epochs", ceil_div(total_steps, std::max<int64_t>(steps_per_epoch, 1))},
                   {"save_steps", period(output.save)},
                   {"train_batch_size", rows_per_rank}});
    return fields;
  }

  void remove_earlier_results() { OwnFiles(output.dir).remove(std::exchange(earlier_results, {})); }

  // After the last line of the logs.
  void close(bool failed, const std::function<void(OwnFiles&)>& write_more) {
    for (Tracker& tracker : trackers) tracker.finish(failed);
    warn_unless_written("the results", [&] {
      remove_earlier_results();
      OwnFiles own(output.dir);
      own.claim({StateFile::kName}, OwnFiles::Part::kResults);
      state_file.write(output.dir, state_fields());
      own.record({StateFile::kName}, OwnFiles::Part::kResults);
      write_more(own);
      own.record(swift_log ? FileNames{TrainerLog::kName, SwiftLog::kName} : FileNames{TrainerLog::kName},
                 OwnFiles::Part::kLogs);
      if (output.plot_loss) warn_unless_written("the plots", [&] { write_plots(output, own); });
    });
    for (Tracker& tracker : trackers) tracker.wait();
    trackers.clear();
  }

  const OutputSettings output;
  const int64_t rows_per_rank;
  const int64_t total_steps;
  const int64_t steps_per_epoch;
  const bool has_perplexity;
  Tally tally;               // Read before the files below are touched, so that a bad checkpoint costs no log.
  const int64_t first_step;  // The checkpoint's, after a resume.
  StateFile state_file;
  TrainerLog trainer_log;
  std::optional<SwiftLog> swift_log;
  std::optional<EventFile> events;
  std::list<Tracker> trackers;
  Progress progress;

  // Another run's, or this one's from before it was resumed.
  FileNames earlier_results = OwnFiles(output.dir).names(OwnFiles::Part::kResults);
  Path last_checkpoint;
  int64_t rows = 0;  // Since first_step.
  Bytes memory;
};

RunLog::RunLog(const Job& job, int64_t total_steps, int64_t steps_per_epoch, const Path& checkpoint)
    : state_(std::make_unique<State>(job, total_steps, steps_per_epoch, checkpoint)) {}

RunLog::~RunLog() = default;

void RunLog::add_step(const StepRecord& record) {
  State& state = *state_;
  Tally& tally = state.tally;
  const bool good = !record.skipped && std::isfinite(record.loss) && std::isfinite(record.grad_norm);
  state.memory = record.memory;
  // The steps before a skipped one are logged under the last of them, so that no mean can pass for its loss.
  if (!good && tally.window.steps > 0 && state.period(state.output.log) > 0) state.record_window();

  tally.step = record.step;
  tally.epoch = record.epoch;
  tally.tokens += record.tokens;
  tally.flops += record.flops;
  state.rows += record.rows;
  state.progress.advance({record.step, good ? std::optional(record.loss) : std::nullopt, tally.tokens, record.memory});
  if (!good) {
    ++tally.skipped_steps;
    tally.window = {};
    tally.window_metrics.clear();
    state.record_skip(record);
    return;
  }

  tally.last_good = record;
  tally.window.add(record.loss);
  for (const auto& [name, value] : record.metrics) {
    if (std::isfinite(value)) tally.window_metrics[name].add(value);
  }
  tally.run.add(record.loss);
  if (state.is_logged(record.step)) {
    state.record_window();
  } else if (record.step == state.total_steps) {
    state.print_window();  // Shown only, so that the files have the Trainer's steps.
  }
}

void RunLog::add_evaluation(const EvaluationRecord& record) {
  state_->tally.evaluated_step = record.step;
  state_->record(record.step, record.epoch, results_of(record));
  if (!std::isfinite(record.loss)) {
    log_warning(fmt::format(
        "the evaluation loss at step {} is not finite, and is logged as null. Lower the learning rate, or train in a "
        "wider type.",
        record.step));
  }
  state_->progress.print(
      fmt::format("eval loss {} on {}{}", loss_text(record.loss), counted(record.rows, "row"), metrics_text(record)));
}

void RunLog::add_divergence(const std::string& how, std::string_view advice) {
  state_->record(state_->tally.step, state_->tally.epoch, {{"diverged", how}});
  log_warning(fmt::format("by step {} the run has diverged: {}. {}", with_commas(state_->tally.step), how, advice));
}

void RunLog::add_recovery() {
  state_->record(state_->tally.step, state_->tally.epoch, {{"recovered", true}});
  log_note(fmt::format("by step {} the loss has come down again.", with_commas(state_->tally.step)));
}

void RunLog::set_best(const BestCheckpoint& best) { state_->tally.best = best; }

void RunLog::write_state(const Path& folder) const {
  state_->state_file.write(folder, state_->state_fields());
  if (state_->swift_log) state_->swift_log->copy_to(folder);
}

void RunLog::set_last_checkpoint(const Path& folder) {
  state_->last_checkpoint = absolute(folder);
  warn_unless_written(kOwnFilesRecord, [this] { state_->remove_earlier_results(); });
}

RunOutcome RunLog::finish(const RunTotals& totals) {
  State& state = *state_;
  const Tally& tally = state.tally;
  state.progress.stop();
  if (!totals.measured_peaks.empty()) state.memory = totals.measured_peaks.front();
  const std::optional<EvaluationRecord>& evaluation = totals.final_evaluation;
  if (evaluation && tally.evaluated_step != evaluation->step) add_evaluation(*evaluation);

  RunOutcome outcome{.steps = tally.step,
                     .skipped_steps = tally.skipped_steps,
                     .epochs = tally.epoch,
                     .tokens = tally.tokens,
                     .train_loss = tally.run.steps > 0 ? std::optional(tally.run.value()) : std::nullopt,
                     .evaluation = evaluation,
                     .best = tally.best,
                     .stopped_early = totals.stopped_early,
                     .diverged = totals.diverged,
                     .result_step = tally.step};
  json results = {{"epoch", tally.epoch},
                  {"skipped_steps", tally.skipped_steps},
                  {"total_flos", tally.flops},
                  {"train_runtime", totals.seconds},
                  {"train_samples_per_second", per_second(state.rows, totals.seconds)},
                  {"train_steps_per_second", per_second(tally.step - state.first_step, totals.seconds)}};
  if (outcome.train_loss) results["train_loss"] = *outcome.train_loss;
  if (!totals.stopped_early.empty()) results["stopped_early"] = totals.stopped_early;
  if (!totals.diverged.empty()) results["diverged"] = totals.diverged;
  state.record(tally.step, tally.epoch, results);
  if (state.swift_log) state.swift_log->finish(tally.step, state.memory, state.last_checkpoint, tally.best);
  if (state.first_step > 0) results["resumed_from_step"] = state.first_step;
  state.close(/*failed=*/false, [&](OwnFiles& own) { write_results(own, results, totals, state.has_perplexity); });

  print_outcome(outcome, totals, state.first_step, tally.last_good);
  if (state.swift_log && !state.last_checkpoint.empty()) log_line("The result is in " + state.last_checkpoint.string());
  print_resources(totals);
  return outcome;
}

void RunLog::fail(std::string_view reason) {
  state_->progress.stop();
  const Tally& tally = state_->tally;
  state_->record(tally.step, tally.epoch, {{"failed", reason}, {"skipped_steps", tally.skipped_steps}});
  state_->close(/*failed=*/true, [](OwnFiles& /*own*/) {});
}

}  // namespace shardfit
