#include "report/evaluation_results.h"

#include <fmt/core.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/events.h"
#include "base/log.h"
#include "base/text.h"
#include "report/python_json.h"
#include "report/run_summary.h"

namespace shardfit {

void report_evaluation(const Job& job, const EvaluationRecord& record) {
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
}

}  // namespace shardfit
