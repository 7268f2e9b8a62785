// `plan` and `estimate`: what a job needs, without running it.
#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/inputs.h"
#include "config/load.h"
#include "hub/estimate.h"
#include "report/own_estimate.h"
#include "report/plan_report.h"

namespace shardfit {
namespace {

constexpr int64_t kMostGpus = 100'000;

int ranks_to_plan_for(const ResourceSettings& resources) {
  return resources.gpus.empty() ? local_rank_count(resources)
                                : static_cast<int>(describe_hardware(resources).ranks.size());
}

// Enough rows of the greatest length for full steps.
Workload worst_rows(const Job& job, int ranks) {
  constexpr int64_t kSteps = 4;
  constexpr int64_t kMostRows = 1 << 22;
  const double rows = static_cast<double>(job.batch.rows_per_rank) * job.batch.accumulation * ranks * kSteps;
  return assumed_workload(static_cast<int64_t>(std::min<double>(rows, kMostRows)), 0, job.data.cutoff_len);
}

// The real rows if they can be tokenised. Otherwise the longest that the job allows, and a warning that says why.
Workload find_workload(const Job& job, const Path& folder, const ModelSpec& spec, int ranks,
                       std::vector<std::string>& warnings) {
  const auto assume = [&](std::string_view reason) {
    warnings.push_back(fmt::format("every row is assumed to have {} (cutoff_len), because {}.",
                                   counted(job.data.cutoff_len, "token"), reason));
  };
  if (job.data.datasets.empty()) {
    assume("the job names no dataset");
    return worst_rows(job, ranks);
  }
  if (!Tokenizer::exists_in(folder) || !spec.cannot_train.empty()) {
    assume(Tokenizer::exists_in(folder) ? "this model cannot be trained yet" : "the model has no tokenizer.json");
    const RowCounts counts = count_rows(job.data);
    return assumed_workload(counts.train, counts.evaluation, job.data.cutoff_len);
  }
  const Dataset dataset = load_dataset(job.data, Tokenizer(folder), spec.vocabulary, usable_cores());
  log_remarks(dataset.notes, {});
  warnings.insert(warnings.end(), dataset.warnings.begin(), dataset.warnings.end());
  return workload_of(dataset);
}

}  // namespace

int plan_command(Arguments arguments) {
  const bool as_json = take_flag(arguments, "json");
  const Job job = load_job(arguments, Purpose::kPlan, ranks_to_plan_for);
  const Path folder = locate(job.model, ModelFiles::kTokenizer);
  const ModelSpec spec = read_model_spec(folder / "config.json");
  const Hardware hardware = job.resources.gpus.empty() ? probe_hardware(job, local_rank_count(job.resources))
                                                       : describe_hardware(job.resources);
  std::vector<std::string> warnings = job.warnings;
  const Workload workload = find_workload(job, folder, spec, static_cast<int>(hardware.ranks.size()), warnings);

  Plan plan = make_plan(job, spec, workload, hardware);
  plan.warnings.insert(plan.warnings.begin(), warnings.begin(), warnings.end());
  log_remarks(job.notes, plan.warnings);
  print_result(as_json ? plan_json(plan) : plan_text(plan, spec));
  return plan.fits ? kExitDone : kExitDoesNotFit;
}

int estimate_command(Arguments arguments) {
  const auto gpus = static_cast<int>(take_number(arguments, "num_gpus_per_node", 1, kMostGpus, 1));
  const auto nodes = static_cast<int>(take_number(arguments, "num_nodes", 1, kMostGpus, 1));
  const auto stage = static_cast<int>(take_number(arguments, "stage", 2, 3, 3));
  if (arguments.size() != 1 || arguments[0].starts_with("--")) {
    const auto option = std::ranges::find_if(arguments, [](const std::string& word) { return word.starts_with("--"); });
    throw UserError(fmt::format("{}. Run `shardfit estimate --help`.",
                                option == arguments.end() ? "estimate takes one model, as a folder or a Hugging Face id"
                                                          : "estimate has no option " + in_quotes(*option)));
  }
  const ModelSpec spec = read_model_spec(locate({arguments[0]}, ModelFiles::kConfig) / "config.json");
  print_result(deepspeed_estimate(spec, stage, gpus, nodes) + "\n" + explain_estimate(spec, stage, gpus, nodes) + "\n" +
               own_estimate(spec, stage, gpus, nodes));
  return kExitDone;
}

}  // namespace shardfit
