#include "report/run_summary.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "report/progress.h"
#include "report/python_json.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr std::size_t kMaxRanksListed = 8;

int64_t tokens_of(const RunTotals& totals) { return std::reduce(totals.rank_tokens.begin(), totals.rank_tokens.end()); }

json counts_of(const std::vector<Bytes>& sizes) {
  json counts = json::array();
  for (const Bytes size : sizes) counts.push_back(size.count);
  return counts;
}

json phases_of(const std::vector<PhaseSeconds>& ranks) {
  json phases;
  for (const PhaseColumn& phase : kPhases) {
    for (const PhaseSeconds& rank : ranks) phases[phase.key].push_back(rank.*phase.seconds);
  }
  return phases;
}

void print_phases(const RunTotals& totals) {
  if (totals.phases.empty() || !(totals.seconds > 0)) return;
  std::vector<std::string> parts;
  double rest = 100;
  for (const PhaseColumn& phase : kPhases) {
    double percent = 0;
    for (const PhaseSeconds& rank : totals.phases) percent += 100 * (rank.*phase.seconds) / totals.seconds;
    percent /= totals.phases.size();
    parts.push_back(fmt::format("{} {:.1f}%", phase.label, percent));
    rest -= percent;
  }
  log_line(fmt::format("Time{}: {}, other {:.1f}%", totals.phases.size() > 1 ? " of the mean rank" : "", join(parts),
                       std::max(rest, 0.0)));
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

std::string loss_text(double loss) { return std::isfinite(loss) ? fmt::format("{:.4f}", loss) : "not finite"; }

std::string metrics_text(const EvaluationRecord& record) {
  std::string text;
  for (const auto& [name, value] : record.metrics) text += fmt::format("  {} {}", name, loss_text(value));
  return text;
}

json results_of(const EvaluationRecord& record) {
  json results = {{"epoch", record.epoch},
                  {"eval_loss", record.loss},
                  {"eval_runtime", record.seconds},
                  {"eval_samples_per_second", per_second(record.rows, record.seconds)}};
  for (const auto& [name, value] : record.metrics) results["eval_" + name] = value;
  return results;
}

void write_results(OwnFiles& own, json results, const RunTotals& totals, bool with_perplexity) {
  const auto write = [&own](const char* name, const json& value) {
    own.write(name, json_text(value, 2) + "\n", OwnFiles::Part::kResults);
  };
  results["train_tokens"] = tokens_of(totals);
  results["rank_tokens"] = totals.rank_tokens;
  results["rank_busy_seconds"] = totals.rank_busy_seconds;
  results["planned_peak_bytes"] = counts_of(totals.planned_peaks);
  results["measured_peak_bytes"] = counts_of(totals.measured_peaks);
  if (!totals.phases.empty()) results["phase_seconds"] = phases_of(totals.phases);
  if (totals.share_of_peak) results["share_of_peak"] = *totals.share_of_peak;
  write("train_results.json", results);
  if (const auto& evaluation = totals.final_evaluation) {
    json evaluated = results_of(*evaluation);
    if (with_perplexity) evaluated["eval_perplexity"] = std::exp(evaluation->loss);
    write("eval_results.json", evaluated);
    results.update(evaluated);
  }
  write("all_results.json", results);
}

void print_outcome(const RunOutcome& outcome, const RunTotals& totals, int64_t first_step,
                   const StepRecord& last_good) {
  if (!outcome.stopped_early.empty()) {
    log_line(fmt::format("Stopped early, after step {}: {}.", outcome.steps, outcome.stopped_early));
  }
  log_line(fmt::format("Trained {}{} on {} in {} ({} tokens/s).", counted(outcome.steps - first_step, "step"),
                       first_step > 0 ? fmt::format(" after step {}", first_step) : "",
                       counted(tokens_of(totals), "token"), format_duration(totals.seconds),
                       with_commas(std::llround(per_second(tokens_of(totals), totals.seconds)))));
  if (outcome.train_loss) {
    log_line(fmt::format("Training loss: {:.4f} on average{}, {:.4f} at step {}", *outcome.train_loss,
                         outcome.skipped_steps > 0 ? " without the skipped steps" : "", last_good.loss,
                         last_good.step));
  }
  if (const auto& evaluation = totals.final_evaluation) {
    log_line("Evaluation loss: " + loss_text(evaluation->loss) + metrics_text(*evaluation));
  }
  if (outcome.best) {
    log_line(fmt::format("Best checkpoint: {} ({})", outcome.best->folder.string(), loss_text(outcome.best->metric)));
  }
  if (!outcome.diverged.empty()) log_warning(fmt::format("the run has diverged: {}.", outcome.diverged));
  if (outcome.skipped_steps > 0) {
    log_warning(fmt::format("{} of {} had a loss or gradient that was not finite, and did not change the weights.{}",
                            with_commas(outcome.skipped_steps), counted(outcome.steps, "step"),
                            outcome.train_loss ? "" : " The model has learned nothing."));
  }
}

void print_resources(const RunTotals& totals) {
  print_phases(totals);
  if (totals.share_of_peak) {
    log_line(fmt::format("MFU: {:.1f}% of the peak rate of arithmetic{}", 100 * *totals.share_of_peak,
                         totals.peak_is_assumed ? ", as assumed: `shardfit doctor` measures it" : ""));
  }
  print_work(totals.rank_tokens, totals.rank_busy_seconds, totals.seconds);
  print_memory(totals.planned_peaks, totals.measured_peaks);
}

}  // namespace shardfit
