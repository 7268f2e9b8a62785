#include "report/evaluation_results.h"

#include <fmt/core.h>

#include <cmath>
#include <list>
#include <nlohmann/json.hpp>

#include "base/events.h"
#include "base/log.h"
#include "base/text.h"
#include "report/job_summary.h"
#include "report/python_json.h"
#include "report/run_summary.h"
#include "report/tracker.h"

namespace shardfit {
namespace {

// At step 0, as the Trainer logs it.
void send_to_trackers(const Job& job, const Plan& plan, nlohmann::json results) {
  results["step"] = 0;
  std::list<Tracker> trackers;
  for (const TrackerSettings& settings : job.output.trackers) {
    try {
      Tracker& tracker = trackers.emplace_back(settings, job.output, resolved_settings(job, plan));
      tracker.add(results, /*restored=*/false);
      tracker.finish(/*failed=*/false);
    } catch (const std::runtime_error& error) {
      log_warning(fmt::format("the log in {} could not be written: {}", settings.name, error.what()));
    }
  }
  for (Tracker& tracker : trackers) tracker.wait();
}

}  // namespace

void report_evaluation(const Job& job, const Plan& plan, const EvaluationRecord& record) {
  const Path& folder = job.output.dir;
  nlohmann::json results = results_of(record);
  results.erase("epoch");
  if (job.data.traits().has_perplexity) results["eval_perplexity"] = std::exp(record.loss);
  log_line(
      fmt::format("eval loss {} on {}{}", loss_text(record.loss), counted(record.rows, "row"), metrics_text(record)));
  publish_event(EventKind::kOutputDir, absolute(folder).string());

  constexpr const char* kAll = "all_results.json";
  OwnFiles own(folder);
  nlohmann::json all = own.owns(kAll) ? nlohmann::json::parse(read_file(folder / kAll)) : nlohmann::json::object();
  all.update(results);
  own.write("eval_results.json", json_text(results, 2) + "\n", OwnFiles::Part::kResults);
  own.write(kAll, json_text(all, 2) + "\n", OwnFiles::Part::kResults);
  log_line(fmt::format("The results are in {}", (folder / "eval_results.json").string()));
  send_to_trackers(job, plan, std::move(results));
}

}  // namespace shardfit
