#include "config/course.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/text.h"

namespace shardfit::config {
namespace {

// What an evaluation of this job measures, space-separated.
std::string metrics_of(const Job& job) {
  if (job.data.traits().compares_answers()) return "loss " + job.preference.metrics;
  if (job.data.task != Task::kEmbedding) return "loss token_acc " + job.output.row_accuracy;
  return job.embedding.loss == EmbeddingLoss::kInfoNce
             ? "loss mrr recall_at_1 recall_at_5 recall_at_10 margin mean_neg mean_pos"
             : "loss mrr recall_at_1 recall_at_5 recall_at_10 pearson_cosine spearman_cosine pearson_euclidean "
               "spearman_euclidean pearson_manhattan "
               "spearman_manhattan pearson_dot_product spearman_dot_product";
}

// 1 unless both intervals are counts of steps.
int64_t evaluations_per_checkpoint(const OutputSettings& output) {
  const auto is_count = [](const Cadence& cadence) {
    return cadence.unit == Cadence::Unit::kSteps && cadence.steps >= 1;
  };
  if (!is_count(output.save) || !is_count(output.evaluate)) return 1;
  return static_cast<int64_t>(std::ceil(output.save.steps / output.evaluate.steps));
}

}  // namespace

GenerationSettings read_generation(const Settings& settings) {
  const auto has = [&](std::string_view key) { return !settings.text(key).empty(); };
  GenerationSettings generation;
  if (has("do_sample")) generation.sample = settings.flag("do_sample");
  if (has("temperature")) generation.temperature = settings.number("temperature");
  if (has("top_p")) generation.top_p = settings.number("top_p");
  if (has("top_k")) generation.top_k = std::max<int64_t>(0, settings.integer("top_k"));
  if (has("repetition_penalty")) generation.repetition_penalty = settings.number("repetition_penalty");
  if (has("max_new_tokens")) generation.max_new_tokens = settings.integer("max_new_tokens");
  generation.skip_special_tokens = settings.flag("skip_special_tokens");
  return generation;
}

void read_prediction(Settings& settings, Job& job) {
  job.predicts = settings.flag("do_predict") || settings.flag("predict_with_generate");
  const bool is_swift = settings.keys().is_swift;
  const bool has_no_steps = settings.number("num_train_epochs") == 0 && settings.integer("max_steps") <= 0;
  const bool is_told_to_train = is_swift || settings.flag("do_train");
  job.evaluates_only = (has_no_steps && settings.flag("eval_on_start")) ||
                       (settings.flag("do_eval") && (has_no_steps || !is_told_to_train));
  job.trains = !job.evaluates_only && (!job.predicts || is_told_to_train);
  if (job.evaluates_only) {
    settings.set_aside("num_train_epochs dataloader_drop_last load_best_model_at_end");
    settings.set_default("num_train_epochs", "1");
  }
  if (!job.predicts) {
    settings.set_aside(
        "max_new_tokens do_sample temperature top_p top_k repetition_penalty num_beams skip_special_tokens");
    return;
  }
  job.generation = read_generation(settings);
  if (settings.integer("num_beams") > 1) {
    settings.refuse("num_beams", "there is no beam search. Remove it: each answer is drawn token by token.");
  }
}

void choose_rows_to_evaluate(Settings& settings, Purpose purpose, Job& job) {
  DataSettings& data = job.data;
  if (job.evaluates_only) job.batch.drop_uneven = false;
  if (data.evaluation_datasets.empty() && data.val_size == 0 && data.saved_tokens.empty()) {
    settings.set_aside("eval_on_start");
  }
  if (!job.predicts && !job.evaluates_only) return;
  const std::string_view key = settings.flag("do_predict") ? "do_predict" : "predict_with_generate";
  if (job.predicts && data.task != Task::kChat) {
    settings.refuse(key, "only a model that is tuned on conversations answers. Remove it.");
  }
  if (!data.evaluation_datasets.empty() || data.val_size > 0) return;
  if (!job.trains) {
    data.evaluation_datasets = std::exchange(data.datasets, {});  // As in LLaMA-Factory before it had eval_dataset.
    if (data.evaluation_datasets.empty() && data.saved_tokens.empty() && purpose != Purpose::kPlan) {
      settings.require("dataset", "Give a file of rows.");
    }
  } else if (purpose != Purpose::kPlan) {
    settings.refuse(
        key, fmt::format("there are no rows to answer. Add {}, or remove this key.",
                         settings.keys().is_swift ? "split_dataset_ratio or val_dataset" : "val_size or eval_dataset"));
  }
}

void read_best_model(Settings& settings, Job& job, Problems& problems) {
  OutputSettings& output = job.output;
  const bool is_swift = settings.keys().is_swift;
  const std::string_view patience_key = is_swift ? "early_stop_interval" : "early_stopping_steps";
  output.load_best_at_end = settings.flag("load_best_model_at_end");
  output.early_stopping_patience = settings.integer(patience_key);
  if (is_swift) output.most_epochs = settings.integer("max_epochs");
  const bool decides = output.load_best_at_end || output.save_best || output.early_stopping_patience > 0;
  const bool evaluates = output.evaluate.unit != Cadence::Unit::kNever;

  if (decides && job.trains && !evaluates && !settings.broken("eval_strategy")) {
    settings.refuse(output.load_best_at_end ? "load_best_model_at_end"
                    : output.save_best      ? "save_strategy"
                                            : patience_key,
                    "this follows the evaluations, but there are none. Set eval_strategy, and give rows to evaluate "
                    "on, or remove this key.");
  }
  if (!evaluates || (!decides && !is_swift && settings.given("metric_for_best_model") == nullptr)) {
    settings.set_aside("metric_for_best_model greater_is_better");
    return;
  }

  output.best_metric = settings.text("metric_for_best_model");
  if (output.best_metric.starts_with("eval_")) output.best_metric.erase(0, std::string_view("eval_").size());
  if (!is_one_of(output.best_metric, metrics_of(job))) {
    const std::string message = fmt::format("this job's evaluation does not measure {}. Use {}.",
                                            in_quotes(output.best_metric), alternatives(metrics_of(job)));
    if (decides) {
      settings.refuse("metric_for_best_model", message);
    } else {
      problems.warn(settings.cite("metric_for_best_model"), message + " No best checkpoint is tracked.");
    }
    output.best_metric.clear();
  }
  settings.set_default("greater_is_better", output.best_metric.ends_with("loss") ? "false" : "true");
  output.greater_is_better = settings.flag("greater_is_better");

  // ms-swift counts checkpoints, and a Job evaluations.
  if (is_swift) output.early_stopping_patience *= evaluations_per_checkpoint(output);
}

ResumeSettings read_resume(Settings& settings, const Job& job) {
  using From = ResumeSettings::From;
  const bool is_swift = settings.keys().is_swift;
  if (!job.trains) settings.set_aside("resume_from_checkpoint");
  ResumeSettings resume;
  const Value* value = settings.given("resume_from_checkpoint");
  if (value == nullptr) {
    if (job.trains && !is_swift && !job.output.overwrite) resume.from = From::kLatestIfAny;
  } else if (!value->is_scalar() || value->text.find('\0') != std::string::npos) {
    settings.refuse("resume_from_checkpoint",
                    fmt::format("expected true or a checkpoint's folder, but found {}.", value->shown()));
  } else if (!value->flag()) {
    resume = {.from = From::kFolder, .folder = settings.input_path("resume_from_checkpoint")};
  } else if (value->flag() == true && is_swift && settings.flag("add_version")) {
    settings.refuse("resume_from_checkpoint",
                    "true looks in the run's own folder, which add_version makes anew. Give the checkpoint's folder, "
                    "or the earlier run's as output_dir with --add_version false.");
  } else if (value->flag() == true) {
    resume.from = From::kLatest;
  }
  if (resume.from == From::kNowhere) {
    settings.set_aside(is_swift ? "ignore_data_skip resume_only_model" : "ignore_data_skip");
  }
  resume.only_model = is_swift && settings.flag("resume_only_model");
  resume.ignore_data_skip = settings.flag("ignore_data_skip");
  return resume;
}

}  // namespace shardfit::config
