#include "run/savings.h"

#include <fmt/core.h>

#include "base/error.h"
#include "config/job_fields.h"
#include "plan/group_formats.h"

namespace shardfit {
namespace {

constexpr double kLeastTimeSaved = 0.02;  // Of a step.

struct ChangedJob {
  Job job;
  std::string flags;
  std::string name;
};

ChangedJob with_narrow_moments(Job job) {
  job.optimizer.narrow_moments = true;
  return {std::move(job), "--optim adamw_8bit", "8-bit AdamW"};
}

ChangedJob with_packed_base(Job job) {
  std::string flags =
      fmt::format("--{} bnb --{} 4", key_of(job, "quantization_method"), key_of(job, "quantization_bit"));
  if (job.tuning.method != Method::kLora) {
    job.tuning = {.method = Method::kLora, .lora_dropout = 0.05};  // Of the dialects' defaults, those that take most.
    flags = fmt::format("--{} lora {}", key_of(job, "finetuning_type"), flags);
  }
  job.tuning.base_format = {Code::kNf4, kFourBitBlock, /*nested=*/true};
  return {std::move(job), std::move(flags), "QLoRA"};
}

}  // namespace

void offer_savings(const Preparation& inputs, const Workload& workload, const Hardware& hardware, Plan& plan) {
  const PreparedJob& prepared = inputs.prepared();
  const Job& job = prepared.job;
  const bool offloads_by_need = plan.offloaded_fraction > 0 && !job.resources.exact_placement;
  if (plan.trainable_parameters == 0 || !prepared.vectors_file.empty() || (plan.fits && !offloads_by_need)) return;

  std::vector<ChangedJob> changes;
  if (!job.optimizer.narrow_moments) changes.push_back(with_narrow_moments(job));
  if (packed_formats(prepared.tuning).empty()) changes.push_back(with_packed_base(job));
  for (const ChangedJob& change : changes) {
    TunedModel model;
    try {
      model = inputs.tuned_for(change.job);
    } catch (const UserError&) {
      continue;  // The job would be refused with it.
    }
    const Plan changed = make_plan(change.job, model.spec, workload, hardware, model.tuning);
    if (!changed.fits || (plan.fits && changed.step_seconds > (1 - kLeastTimeSaved) * plan.step_seconds)) continue;
    plan.savings.push_back({change.name, change.flags, changed.step_seconds, changed.offloaded_fraction});
    plan.alternatives.push_back(change.flags);
  }
}

}  // namespace shardfit
