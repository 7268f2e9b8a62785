// `plan MODEL`: what can be tuned on this hardware, by each method.
#include <algorithm>
#include <exception>

#include "base/error.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/plan.h"
#include "plan/alternatives.h"
#include "report/method_report.h"
#include "run/assumed_images.h"
#include "run/inputs.h"

namespace shardfit {
namespace {

constexpr int64_t kLengthStep = 64;
constexpr int64_t kLongestTried = int64_t{1} << 24;

// Up to the length that the model was made for.
std::optional<Plan> plan_longest_rows(const PreparedJob& prepared, const Hardware& hardware) {
  Job job = prepared.job;
  job.data.datasets = job.data.evaluation_datasets = {};
  job.data.packing = false;
  const int64_t most = std::min(prepared.spec.max_positions, kLongestTried);
  const auto workload_at = [&](int64_t steps) {
    std::vector<std::string> known_warnings;
    job.data.cutoff_len = std::min(steps * kLengthStep, most);
    Workload text =
        assume_workload(job, assume_counts(job.batch, static_cast<int>(hardware.ranks.size())), known_warnings);
    if (!is_likely_to_have_images(prepared.job, prepared.spec) || !prepared.job.data.datasets.empty()) return text;
    return with_assumed_images(std::move(text), job.data, prepared, known_warnings);
  };
  int64_t fitting = 0;
  for (int64_t too_long = ceil_div(most, kLengthStep) + 1; too_long - fitting > 1;) {
    const int64_t middle = (fitting + too_long) / 2;
    const Workload workload = workload_at(middle);
    (can_fit(job, prepared.spec, workload, hardware, prepared.tuning) ? fitting : too_long) = middle;
  }
  if (fitting == 0) return std::nullopt;
  const Workload workload = workload_at(fitting);
  return make_plan(job, prepared.spec, workload, hardware, prepared.tuning);
}

void add_new(std::vector<std::string>& remarks, const std::vector<std::string>& more) {
  for (const std::string& remark : more) {
    if (std::ranges::count(remarks, remark) == 0) remarks.push_back(remark);
  }
}

}  // namespace

int plan_methods(const Arguments& arguments, Dialect dialect, const std::vector<MethodFlags>& methods, bool as_json) {
  std::vector<MethodPlan> plans;
  std::optional<ModelSpec> spec;
  std::exception_ptr first_refusal;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  for (const MethodFlags& method : methods) {
    MethodPlan& planned = plans.emplace_back(MethodPlan{method.name, join(method.flags, " ")});
    Arguments words = arguments;
    words.insert(words.end(), method.flags.begin(), method.flags.end());
    try {
      Preparation inputs(load_job(words, Purpose::kPlan, ranks_to_plan_for, dialect), Purpose::kPlan);
      Plan plan = plan_job(inputs);
      planned.longest = plan_longest_rows(inputs.prepared(), hardware_to_plan_for(inputs.prepared().job));
      spec = inputs.prepared().spec;
      add_new(notes, inputs.notes());
      add_new(warnings, plan.warnings);
      planned.plan = std::move(plan);
    } catch (const UserError& error) {  // Such as full tuning of a model that is stored quantised.
      planned.refusal = error.what();
      if (!first_refusal) first_refusal = std::current_exception();
    }
  }
  if (!spec) std::rethrow_exception(first_refusal);
  log_remarks(notes, warnings);
  print_result(as_json ? methods_json(plans) : methods_text(plans, *spec));
  const bool any_fits = std::ranges::any_of(plans, [](const MethodPlan& plan) { return plan.longest.has_value(); });
  return any_fits ? kExitDone : kExitDoesNotFit;
}

}  // namespace shardfit
