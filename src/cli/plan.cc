// `plan`: what a job needs, without running it.
#include "cli/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/events.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/side_files.h"
#include "cli/commands.h"
#include "hardware/cards.h"
#include "report/plan_report.h"
#include "run/absent_data.h"
#include "run/assumed_images.h"
#include "run/inputs.h"
#include "run/job_checks.h"
#include "run/savings.h"

namespace shardfit {
namespace {

int64_t rows_per_example(const Job& job) {
  if (job.data.traits().rows != RowForm::kRelatedTexts) {
    return job.data.packing ? std::max<int64_t>(ceil_div(job.data.packing_length, job.data.cutoff_len), 1) : 1;
  }
  return 2 + (job.embedding.takes_negatives() ? job.embedding.hard_negatives.value_or(0) : 0);
}

Examples examples_of(int64_t count, int64_t rows_each) {
  Examples examples{std::vector<int64_t>(count + 1), RowList(count * rows_each)};
  for (int64_t example = 0; example <= count; ++example) examples.starts[example] = example * rows_each;
  std::iota(examples.rows.begin(), examples.rows.end(), 0);
  return examples;
}

// A plan for a model without its tokenizer, or for another machine, is often made where the data is not.
void forget_absent_data(Job& job, const ModelFacts& model, bool has_tokenizer) {
  if (has_tokenizer && job.resources.gpus.empty()) return;
  const std::vector<std::string> absent = find_absent_datasets(job.data, model);
  if (absent.empty()) return;
  job.warnings.push_back(
      fmt::format("the data set {} is not on this machine, so the number and length of the rows are assumed.",
                  in_quotes(absent.front(), 400)));
  job.data.datasets.clear();
  job.data.evaluation_datasets.clear();
}

// What a run would refuse or warn of, although it has no bearing on whether the job fits.
void warn_of_the_run(const Job& job, const Workload& workload, int ranks, std::vector<std::string>& warnings) {
  if (!workload.assumed) {
    if (const auto problem = lacks_negatives(job, workload.train_examples, ranks)) warnings.push_back(*problem);
  }
  const bool steps_known = !workload.assumed || (!job.data.datasets.empty() && !job.data.packing);
  if (!steps_known) return;
  if (const auto warning = schedule_ends_early(job, workload, ranks)) warnings.push_back(*warning);
}

// Without a job file to say so, a GPU computes in 16 bits, as nearly every job has it.
Arguments usual_precision(const Job& job) {
  const Hardware hardware = hardware_to_plan_for(job);
  if (hardware.kind == DeviceKind::kCpu) return {};
  const bool bf16 = std::ranges::all_of(hardware.ranks, has_bf16, &RankHardware::compute_capability);
  return precision_flags(job, bf16 ? DType::kBFloat16 : DType::kFloat16);
}

}  // namespace

int ranks_to_plan_for(const ResourceSettings& resources) {
  return resources.gpus.empty() ? local_rank_count(resources)
                                : static_cast<int>(describe_hardware(resources).ranks.size());
}

Hardware hardware_to_plan_for(const Job& job) {
  return job.resources.gpus.empty() ? probe_hardware(job, local_rank_count(job.resources))
                                    : describe_hardware(job.resources);
}

RowCounts assume_counts(const BatchSettings& batch, int ranks) {
  constexpr int64_t kSteps = 4;
  constexpr int64_t kMostRows = 1 << 22;
  const double rows = static_cast<double>(batch.rows_per_rank) * batch.accumulation * ranks * kSteps;
  return {static_cast<int64_t>(std::min<double>(rows, kMostRows))};
}

Workload assume_workload(const Job& job, RowCounts counts, std::vector<std::string>& warnings) {
  constexpr double kMostRows = 1 << 28;
  const int64_t each = rows_per_example(job);
  if (job.data.traits().rows == RowForm::kPair) {  // Two answers that fill the cutoff, and share nothing.
    Workload pairs = assumed_workload(counts.train, counts.evaluation, 2 * job.data.cutoff_len);
    for (std::vector<RowSize>* rows : {&pairs.train, &pairs.evaluation}) {
      for (RowSize& row : *rows) row.targets = job.data.traits().gives_score ? 2 : row.targets;
    }
    return pairs;
  }
  if (each == 1) return assumed_workload(counts.train, counts.evaluation, job.data.cutoff_len);
  if (static_cast<double>(counts.train + counts.evaluation) * each > kMostRows) {
    throw UserError(
        fmt::format("{} of {} each are too many to plan for without a tokenizer. Give a model that has one.",
                    counted(counts.train + counts.evaluation, "example"), counted(each, "row")));
  }

  Workload workload = assumed_workload(counts.train * each, counts.evaluation * each, job.data.cutoff_len);
  workload.train_examples = examples_of(counts.train, each);
  workload.evaluation_examples = examples_of(counts.evaluation, each);
  workload.data += workload.train_examples.memory() + workload.evaluation_examples.memory();
  if (!job.data.traits().gives_vector) return workload;

  for (RowSize& row : workload.train) row.targets = 1;
  for (RowSize& row : workload.evaluation) row.targets = 1;
  if (job.embedding.takes_negatives() && !job.embedding.hard_negatives) {
    warnings.emplace_back("every example is assumed to have no hard negatives. INFONCE_HARD_NEGATIVES sets a number.");
  }
  return workload;
}

Plan plan_job(Preparation& inputs) {
  PreparedJob& prepared = inputs.prepared();
  Job& job = prepared.job;
  const ModelFacts model = facts_of(job, prepared.spec, prepared.model_folder);
  forget_absent_data(job, model, inputs.has_tokenizer());
  const Hardware hardware = hardware_to_plan_for(job);
  const bool real_rows = inputs.has_tokenizer() && !job.data.datasets.empty();
  if (real_rows) {
    inputs.read_data(usable_cores());
  } else if (prepared.spec.position_limit > 0) {
    job.data.cutoff_len = std::min(job.data.cutoff_len, prepared.spec.position_limit);
  }
  const int ranks = static_cast<int>(hardware.ranks.size());
  RowCounts counts = assume_counts(job.batch, ranks);
  if (job.data.datasets.empty()) {
    counts.has_images = is_likely_to_have_images(job, prepared.spec);
  } else if (!real_rows) {
    counts = count_rows(job.data, model);
  }
  if (!real_rows) inputs.use_tower(counts.has_images);
  std::vector<std::string> warnings = inputs.warnings();
  Workload workload = real_rows ? inputs.workload() : assume_workload(job, counts, warnings);
  if (counts.has_images) workload = with_assumed_images(std::move(workload), job.data, prepared, warnings);
  warn_of_the_run(job, workload, ranks, warnings);

  Plan plan = make_plan(job, prepared.spec, workload, hardware, prepared.tuning);
  offer_savings(inputs, workload, hardware, plan);
  plan.warnings.insert(plan.warnings.begin(), warnings.begin(), warnings.end());
  return plan;
}

int plan_command(Arguments arguments) {
  const std::size_t words = arguments.size();
  Dialect dialect = take_dialect(arguments);
  const bool names_dialect = arguments.size() < words;
  const bool as_json = take_flag(arguments, "json");
  const bool with_origins = take_flag(arguments, "origins");
  put_gpus_last(arguments);
  if (!names_dialect && has_only_swift_keys(arguments)) {
    dialect = Dialect::kSwift;
    log_remarks({"these are ms-swift's keys, so the plan is for `shardfit sft`."}, {});
  }
  if (name_leading_model(arguments, dialect)) {
    const Job job = load_job(arguments, Purpose::kPlan, ranks_to_plan_for, dialect);
    const Arguments precision = usual_precision(job);
    std::vector<MethodFlags> methods = methods_to_compare(job, dialect);
    for (MethodFlags& method : methods) method.flags.insert(method.flags.end(), precision.begin(), precision.end());
    if (!methods.empty()) return plan_methods(arguments, dialect, methods, as_json);
    arguments.insert(arguments.end(), precision.begin(), precision.end());
  }
  Preparation inputs(load_job(arguments, Purpose::kPlan, ranks_to_plan_for, dialect), Purpose::kPlan);
  const Plan plan = plan_job(inputs);
  const PreparedJob& prepared = inputs.prepared();
  const Job& job = prepared.job;
  log_remarks(inputs.notes(), plan.warnings);
  if (with_origins && as_json) log_line(describe_origins(job));
  if (with_origins && !as_json) print_result(describe_origins(job) + "\n");
  if (as_json) publish_event(EventKind::kText, plan_text(plan, prepared.spec));
  print_result(as_json ? plan_json(plan) : plan_text(plan, prepared.spec));
  return plan.fits ? kExitDone : kExitDoesNotFit;
}

}  // namespace shardfit
