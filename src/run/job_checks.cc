#include "run/job_checks.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/output_folder.h"
#include "dataset/steps.h"

namespace shardfit {

std::optional<std::string> schedule_ends_early(const Job& job, const Workload& workload, int ranks) {
  const auto literal = job.schedule.numbers.find("total_num_steps");
  if (literal == job.schedule.numbers.end()) return std::nullopt;
  const auto scheduled = static_cast<int64_t>(literal->second);
  const int64_t examples = workload.train_examples.count(std::ssize(workload.train));
  const int64_t steps = StepSchedule(job.batch, examples, ranks).total_steps();
  if (scheduled >= steps) return std::nullopt;
  return fmt::format(
      "{}: total_num_steps is {}, but the run has {}. Once the schedule has ended, the learning rate stays at its "
      "floor, which is 0 or nearly so by default. Write \"auto\" there.",
      job.origins.at("scheduler.params.total_num_steps"), with_commas(scheduled), counted(steps, "step"));
}

std::optional<std::string> lacks_negatives(const Job& job, const Examples& examples, int ranks) {
  constexpr std::size_t kAnchorAndPositive = 2;
  const EmbeddingSettings& settings = job.embedding;
  if (job.data.traits().rows != RowForm::kRelatedTexts || !settings.takes_negatives()) return std::nullopt;
  const int64_t count = examples.count(0);
  for (int64_t example = 0; example < count; ++example) {
    if (examples.rows_of(example).size() > kAnchorAndPositive) return std::nullopt;
  }
  if (settings.use_batch && job.samples_per_loss(ranks) > 1 && count > 1) return std::nullopt;

  const char* cause = !settings.use_batch ? "infonce_use_batch is off"
                      : count > 1         ? "a batch is one row"
                                          : "there is only one row";
  const char* first = !settings.use_batch ? "set --infonce_use_batch true and " : count > 1 ? "" : "add rows and ";
  return fmt::format(
      "no anchor has a negative, so the InfoNCE loss would always be 0: the rows have no hard negatives, and {}. Give "
      "the rows hard negatives (negative_messages), or {}let other rows serve: with --per_device_train_batch_size 2 or "
      "more, or with --infonce_whole_step true and --gradient_accumulation_steps 2 or more.",
      cause, first);
}

void check_judges_result(const PreparedJob& prepared) {
  const Job& job = prepared.job;
  const Path& folder = job.output.dir;
  const std::vector<Path>& adapters = job.tuning.adapters.empty() ? job.tuning.merged_adapters : job.tuning.adapters;
  const Path& judged = adapters.empty() ? prepared.model_folder : adapters.back();
  const std::vector<Path> trained = holds_result(folder) ? std::vector{folder} : checkpoints_in(folder);
  const auto is_judged = [&judged](const Path& model) {
    std::error_code absent;
    return std::filesystem::equivalent(judged, model, absent);
  };
  if (trained.empty() || std::ranges::any_of(trained, is_judged)) return;
  throw UserError(fmt::format(
      "{}: output_dir holds a trained model, but the job runs {}, whose results would pass for that model's. Name {} "
      "as the model or the adapter, or give another output_dir.",
      folder.string(), adapters.empty() ? job.model.name_or_path : judged.string(), trained.front().string()));
}

}  // namespace shardfit
