#include "report/run_log.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "report/line_file.h"
#include "report/progress.h"
#include "report/swift_log.h"

namespace shardfit {
namespace {

// Its keys are sorted, as in the Trainer's files, and it writes a number that is not finite as null.
using nlohmann::json;

constexpr std::size_t kMaxRanksListed = 8;

struct MeanLoss {
  double sum = 0;
  int64_t steps = 0;

  void add(double loss) {
    sum += loss;
    ++steps;
  }
  double value() const { return sum / steps; }
};

double hundredths(double value) { return std::round(value * 100) / 100; }
double per_second(int64_t count, double seconds) { return seconds > 0 ? count / seconds : 0; }

json counts_of(const std::vector<Bytes>& sizes) {
  json counts = json::array();
  for (const Bytes size : sizes) counts.push_back(size.count);
  return counts;
}

json results_of(const EvaluationRecord& record) {
  json results = {{"epoch", record.epoch},
                  {"eval_loss", record.loss},
                  {"eval_runtime", record.seconds},
                  {"eval_samples_per_second", per_second(record.rows, record.seconds)}};
  for (const auto& [name, value] : record.metrics) results["eval_" + name] = value;
  return results;
}

std::string loss_text(double loss) { return std::isfinite(loss) ? fmt::format("{:.4f}", loss) : "not finite"; }

std::string metrics_text(const EvaluationRecord& record) {
  std::string text;
  for (const auto& [name, value] : record.metrics) text += fmt::format("  {} {}", name, loss_text(value));
  return text;
}

void print_work(const std::vector<int64_t>& tokens, const std::vector<double>& busy, double seconds) {
  if (tokens.size() < 2 || busy.size() != tokens.size()) return;
  const auto print = [&](std::size_t rank, std::string_view remark) {
    log_line(fmt::format("Work of rank {}{}: {}, busy for {:.1f} of {:.1f} s", rank, remark,
                         counted(tokens[rank], "token"), busy[rank], seconds));
  };
  if (tokens.size() > kMaxRanksListed) {
    print(std::ranges::min_element(busy) - busy.begin(), ", the least busy");
    print(std::ranges::max_element(busy) - busy.begin(), ", the busiest");
    return;
  }
  for (std::size_t rank = 0; rank < tokens.size(); ++rank) print(rank, "");
}

void print_memory(const std::vector<Bytes>& planned, const std::vector<Bytes>& measured) {
  SHARDFIT_ASSERT(planned.size() == measured.size());
  const auto share = [&](std::size_t rank) {
    return static_cast<double>(measured[rank].count) / std::max<int64_t>(planned[rank].count, 1);
  };
  const auto print = [&](std::size_t rank, std::string_view remark) {
    log_line(fmt::format("Peak memory of rank {}{}: planned {}, measured {} ({:.1f}%)", rank, remark,
                         format_bytes(planned[rank]), format_bytes(measured[rank]), 100 * share(rank)));
  };
  std::size_t fullest = 0;
  for (std::size_t rank = 0; rank < planned.size(); ++rank) {
    if (planned.size() <= kMaxRanksListed) print(rank, "");
    if (share(rank) > share(fullest)) fullest = rank;
  }
  if (planned.size() > kMaxRanksListed) print(fullest, fmt::format(", the fullest of {}", planned.size()));
}

}  // namespace

int64_t period_of(const Cadence& cadence, int64_t total_steps, int64_t steps_per_epoch) {
  if (cadence.unit == Cadence::Unit::kEpoch) return steps_per_epoch;
  if (cadence.unit == Cadence::Unit::kNever || !(cadence.steps > 0)) return 0;
  return static_cast<int64_t>(cadence.steps < 1 ? std::ceil(total_steps * cadence.steps)
                                                : std::min(cadence.steps, 0x1p62));
}

struct RunLog::State {
  State(const Job& job, int64_t total, int64_t per_epoch)
      : output(job.output),
        rows_per_rank(job.batch.rows_per_rank),
        total_steps(total),
        steps_per_epoch(per_epoch),
        pretraining(job.data.task == Task::kPretrain),
        log_file(output.dir / "trainer_log.jsonl"),
        progress(total) {
    if (output.result_in_checkpoint) swift_log.emplace(output, total);
  }

  int64_t period(const Cadence& cadence) const { return period_of(cadence, total_steps, steps_per_epoch); }

  bool is_logged(int64_t step) const {
    const int64_t every = period(output.log);
    return (every > 0 && step % every == 0) || (step == 1 && output.log_first_step) ||
           (step == total_steps && output.log.unit == Cadence::Unit::kEpoch);  // An epoch that is cut short.
  }

  // One event: `entry` goes to log_history, and `fields` to a line of trainer_log.jsonl.
  void record(int64_t step, double epoch, json entry, const Json& fields) {
    entry["step"] = step;
    entry["epoch"] = epoch;
    history += fmt::format("{}\n    {}", history.empty() ? "" : ",", entry.dump());
    if (swift_log) swift_log->add(entry, step, progress, last.memory);

    Json line = {{"current_steps", step}, {"total_steps", total_steps}};
    line.update(fields);
    line["epoch"] = epoch;
    line["percentage"] = total_steps > 0 ? hundredths(100.0 * step / total_steps) : 100;
    line["elapsed_time"] = format_duration(progress.elapsed_seconds());
    line["remaining_time"] = format_duration(progress.remaining_seconds());
    line["throughput"] = hundredths(progress.tokens_per_second());
    line["total_tokens"] = tokens;
    log_file.append(line.dump());
  }

  void print_window() {
    progress.print(fmt::format("loss {:.4f}  grad norm {:.4g}  lr {:.2e}  epoch {:.2f}", window.value(),
                               last_good.grad_norm, last_good.learning_rate, last.epoch));
  }

  void record_window() {
    const double loss = window.value();
    record(last.step, last.epoch,
           {{"loss", loss}, {"grad_norm", last_good.grad_norm}, {"learning_rate", last_good.learning_rate}},
           {{"loss", loss}, {"grad_norm", last_good.grad_norm}, {"lr", last_good.learning_rate}});
    print_window();
    window = {};
  }

  void print_summary(const RunTotals& totals, int64_t train_tokens) const {
    log_line(fmt::format("Trained {} on {} in {} ({} tokens/s).", counted(last.step, "step"),
                         counted(train_tokens, "token"), format_duration(totals.seconds),
                         with_commas(std::llround(per_second(train_tokens, totals.seconds)))));
    if (run.steps > 0) {
      log_line(fmt::format("Training loss: {:.4f} on average, {:.4f} at step {}", run.value(), last_good.loss,
                           last_good.step));
    }
    if (const auto& evaluation = totals.final_evaluation) {
      log_line("Evaluation loss: " + loss_text(evaluation->loss) + metrics_text(*evaluation));
    }
    if (swift_log && !swift_log->last_checkpoint().empty()) {
      log_line("The result is in " + swift_log->last_checkpoint().string());
    }
    if (skipped_steps > 0) {
      log_warning(fmt::format("{} of {} had a loss or gradient that was not finite, and did not change the weights.{}",
                              with_commas(skipped_steps), counted(last.step, "step"),
                              run.steps == 0 ? " The model has learned nothing." : ""));
    }
    print_work(totals.rank_tokens, totals.rank_busy_seconds, totals.seconds);
    print_memory(totals.planned_peaks, totals.measured_peaks);
  }

  const OutputSettings output;
  const int64_t rows_per_rank;
  const int64_t total_steps;
  const int64_t steps_per_epoch;
  const bool pretraining;
  LineFile log_file;
  std::optional<SwiftLog> swift_log;
  Progress progress;

  std::string history;  // The items of log_history as text, which takes a fraction of the memory of a tree.
  StepRecord last;
  StepRecord last_good;
  MeanLoss window;  // The good steps since the last logged one.
  MeanLoss run;
  int64_t skipped_steps = 0;
  int64_t rows = 0;
  int64_t tokens = 0;
  double flops = 0;
  std::optional<int64_t> evaluated_step;
};

RunLog::RunLog(const Job& job, int64_t total_steps, int64_t steps_per_epoch)
    : state_(std::make_unique<State>(job, total_steps, steps_per_epoch)) {}

RunLog::~RunLog() = default;

void RunLog::add_step(const StepRecord& record) {
  State& state = *state_;
  const bool good = !record.skipped && std::isfinite(record.loss) && std::isfinite(record.grad_norm);
  state.last = record;
  state.rows += record.rows;
  state.tokens += record.tokens;
  state.flops += record.flops;
  state.progress.advance({record.step, good ? std::optional(record.loss) : std::nullopt, state.tokens, record.memory});

  if (good) {
    state.last_good = record;
    state.window.add(record.loss);
    state.run.add(record.loss);
  } else {
    ++state.skipped_steps;
    state.record(record.step, record.epoch, {{"skipped", true}}, {{"skipped", true}});
    state.progress.print("skipped: the loss or the gradient is not finite");
  }

  if (state.window.steps == 0) return;
  if (state.is_logged(record.step)) {
    state.record_window();
  } else if (record.step == state.total_steps) {
    state.print_window();  // Shown only, so that the files have the Trainer's steps.
  }
}

void RunLog::add_evaluation(const EvaluationRecord& record) {
  state_->evaluated_step = record.step;
  Json fields = {{"eval_loss", record.loss}};
  for (const auto& [name, value] : record.metrics) fields["eval_" + name] = value;
  state_->record(record.step, record.epoch, results_of(record), fields);
  if (!std::isfinite(record.loss)) {
    log_warning(fmt::format(
        "the evaluation loss at step {} is not finite, and is logged as null. Lower the learning rate, or train in a "
        "wider type.",
        record.step));
  }
  state_->progress.print(
      fmt::format("eval loss {} on {}{}", loss_text(record.loss), counted(record.rows, "row"), metrics_text(record)));
}

void RunLog::write_state(const Path& folder) const {
  const State& state = *state_;
  // TrainerState.load_from_json refuses any key that it does not know.
  const json fields = {{"best_global_step", nullptr},
                       {"best_metric", nullptr},
                       {"best_model_checkpoint", nullptr},
                       {"epoch", state.last.epoch},
                       {"eval_steps", state.period(state.output.evaluate)},
                       {"global_step", state.last.step},
                       {"logging_steps", state.period(state.output.log)},
                       {"max_steps", state.total_steps},
                       {"num_input_tokens_seen", state.tokens},
                       {"num_train_epochs", ceil_div(state.total_steps, std::max<int64_t>(state.steps_per_epoch, 1))},
                       {"save_steps", state.period(state.output.save)},
                       {"total_flos", state.flops},
                       {"train_batch_size", state.rows_per_rank}};
  std::string text = "{\n";
  for (const auto& [key, value] : fields.items()) text += fmt::format("  \"{}\": {},\n", key, value.dump());
  text += fmt::format("  \"log_history\": [{}\n  ]\n}}\n", state.history);
  write_file(folder / "trainer_state.json", text);
  if (std::optional<SwiftLog>& log = state_->swift_log; log && folder != state.output.dir) log->add_checkpoint(folder);
}

void RunLog::finish(const RunTotals& totals) {
  State& state = *state_;
  const Path& folder = state.output.dir;
  const auto write = [&folder](const char* name, const json& value) {
    write_file(folder / name, value.dump(2) + "\n");
  };
  state.progress.stop();
  const std::optional<EvaluationRecord>& evaluation = totals.final_evaluation;
  if (evaluation && state.evaluated_step != evaluation->step) add_evaluation(*evaluation);

  json results = {{"epoch", state.last.epoch},
                  {"skipped_steps", state.skipped_steps},
                  {"total_flos", state.flops},
                  {"train_runtime", totals.seconds},
                  {"train_samples_per_second", per_second(state.rows, totals.seconds)},
                  {"train_steps_per_second", per_second(state.run.steps + state.skipped_steps, totals.seconds)}};
  if (state.run.steps > 0) results["train_loss"] = state.run.value();
  state.record(state.last.step, state.last.epoch, results, {{"skipped_steps", state.skipped_steps}});
  write_state(folder);
  if (state.swift_log) state.swift_log->finish(state.last.step, state.last.memory);

  const int64_t train_tokens = std::reduce(totals.rank_tokens.begin(), totals.rank_tokens.end());
  results["train_tokens"] = train_tokens;
  results["rank_tokens"] = totals.rank_tokens;
  results["rank_busy_seconds"] = totals.rank_busy_seconds;
  results["planned_peak_bytes"] = counts_of(totals.planned_peaks);
  results["measured_peak_bytes"] = counts_of(totals.measured_peaks);
  write("train_results.json", results);
  if (evaluation) {
    json evaluated = results_of(*evaluation);
    if (state.pretraining) evaluated["eval_perplexity"] = std::exp(evaluation->loss);
    write("eval_results.json", evaluated);
    results.update(evaluated);
  } else {
    std::error_code ignored;  // An earlier run's would pass for this one's.
    std::filesystem::remove(folder / "eval_results.json", ignored);
  }
  write("all_results.json", results);
  state.print_summary(totals, train_tokens);
}

}  // namespace shardfit
