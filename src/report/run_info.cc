#include "report/run_info.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/own_files.h"
#include "report/job_summary.h"
#include "report/plan_report.h"

namespace shardfit {
namespace {

constexpr int64_t kMostBins = 48;

// A histogram whose bin i has the rows of i * width + 1 to (i + 1) * width tokens, and exact percentiles.
Json lengths_of(const std::vector<RowSize>& rows, int64_t width) {
  if (rows.empty()) return nullptr;
  std::map<int64_t, int64_t> rows_by_length;
  int64_t tokens = 0;
  int64_t targets = 0;
  for (const RowSize& row : rows) {
    ++rows_by_length[row.tokens];
    tokens += row.tokens;
    targets += row.targets;
  }
  const int64_t longest = rows_by_length.rbegin()->first;
  Json lengths = {{"rows", rows.size()}, {"tokens", tokens}, {"targets", targets}};
  std::vector<int64_t> bins(std::max<int64_t>(ceil_div(longest, width), 1));
  int64_t seen = 0;
  for (const auto& [length, count] : rows_by_length) {
    bins[std::max<int64_t>(length - 1, 0) / width] += count;
    seen += count;
    for (const auto& [name, percent] : {std::pair{"shortest", 0}, {"median", 50}, {"p95", 95}, {"longest", 100}}) {
      if (100 * seen >= percent * std::ssize(rows) && !lengths.contains(name)) lengths[name] = length;
    }
  }
  lengths["bins"] = bins;
  return lengths;
}

}  // namespace

void write_run_info(const Job& job, const Plan& plan, const Workload& workload) {
  int64_t width = 1;
  while (width * kMostBins < plan.longest_row) width *= 2;
  const Json info = {{"name", run_name(job.output)},
                     {"settings", resolved_settings(job, plan)},
                     {"lengths",
                      {{"bin_tokens", width},
                       {"train", lengths_of(workload.train, width)},
                       {"evaluation", lengths_of(workload.evaluation, width)}}}};
  OwnFiles own(job.output.dir);
  set_foreign_files_aside(own.folder(), own.in_the_way_of({kPlanFile, kRunInfoFile}));
  own.write(kPlanFile, plan_json(plan), OwnFiles::Part::kLogs);
  own.write(kRunInfoFile, info.dump(2, ' ', false, Json::error_handler_t::replace) + "\n", OwnFiles::Part::kLogs);
}

Json recorded_settings(const Path& folder) { return Json::parse(read_file(folder / kRunInfoFile)).at("settings"); }

}  // namespace shardfit
