#include "run/predict.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/own_files.h"
#include "generate/predictions.h"
#include "launch/signals.h"
#include "run/inputs.h"
#include "run/job_checks.h"

namespace shardfit {
namespace {

// Rows that are answered side by side share each reading of the weights.
constexpr int64_t kMostSequences = 16;

Preparation open_model(Job job, std::vector<Path> adapters) {
  job.tuning = {.method = adapters.empty() ? Method::kFull : Method::kLora,
                .adapters = std::move(adapters),
                .base_format = job.tuning.base_format};
  return {std::move(job), Purpose::kTrain, {.frozen = true}};
}

void make_folder(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) return;
  throw UserError(
      fmt::format("{}: cannot make this folder: {}. Give another output_dir.", folder.string(), error.message()));
}

}  // namespace

Prediction::Prediction(const Preparation& inputs, const Hardware& node)
    : job_(inputs.prepared().job),
      node_(node),
      questions_(load_questions(job_, inputs.tokenizer(), inputs.facts(), usable_cores())) {
  plan_for(inputs.prepared());
}

InferencePlan Prediction::plan_for(const PreparedJob& model) const {
  const TokenRows& rows = questions_.evaluation;
  std::vector<std::string> unused;
  const int64_t new_tokens = choose_decoding(model.job, model.model_folder, {}, unused).max_new_tokens;
  InferenceShape shape{job_.compute, context_for(rows, model.spec, new_tokens), std::min(rows.count(), kMostSequences)};
  shape.image_patches = rows.largest_image();
  const int64_t most_patches = std::ranges::max(rows.sizes(), {}, &RowSize::patches).patches;
  const Bytes pixels{model.spec.images ? most_patches * model.spec.images->patch_bytes() : 0};  // Of a row.
  for (;; --shape.sequences) {
    const Bytes data = rows.memory() + questions_.decoding + pixels * shape.sequences;
    InferencePlan plan = plan_inference(model.spec, model.tuning, shape, as_one_rank(node_), data);
    if (plan.fits) return plan;
    if (shape.sequences > 1) continue;
    throw DoesNotFit(fmt::format(
        "the job cannot answer its rows within its memory, so it was not started: {}. Answering holds the model whole "
        "on one device. Allow more memory, lower max_new_tokens{}.",
        describe_shortfall(plan), job_.trains ? ", or train without do_predict and predict in a job of its own" : ""));
  }
}

void Prediction::run(Preparation& model, const Path& folder) const {
  const PreparedJob& prepared = model.prepared();
  std::vector<std::string> warnings;
  const Decoding decoding = choose_decoding(prepared.job, prepared.model_folder, questions_.chat.stop_ids, warnings);
  log_remarks({}, warnings);
  model.use_tower(questions_.evaluation.largest_image() > 0);
  model.find_weights();
  const InferencePlan plan = plan_for(prepared);
  make_folder(folder);
  const FileNames files{"generated_predictions.jsonl", "predict_results.json"};
  // Beside a model they describe it, as its card does, and must not outlast it.
  const OwnFiles::Part part = holds_result(folder) ? OwnFiles::Part::kCard : OwnFiles::Part::kLogs;
  OwnFiles(folder).claim(files, part);

  log_line(fmt::format("Answering on the {} in {}, {} at a time: {}.", node_.ranks.front().name,
                       name_of(plan.shape.compute), counted(plan.shape.sequences, "row"), describe(decoding.sampling)));
  show_status("Loading the weights");
  ImageLoader images(questions_, job_.data);
  write_predictions({questions_.evaluation, model.tokenizer(), prepared.spec, decoding, plan.shape, job_.seed, images},
                    *load_language_model(prepared, plan), folder);
  OwnFiles(folder).record(files, part);
}

void Prediction::run_on_result(const Path& result) const {
  exit_on_signals();  // The trainer took them as a request to save, and nothing is left to save.
  Job job = job_;
  job.data.added_tokens = job.data.added_special_tokens = {};  // The saved tokenizer has them.
  const bool is_adapter = job.tuning.method == Method::kLora;
  if (!is_adapter) job.model = {.name_or_path = std::filesystem::absolute(result).string()};
  Preparation model = open_model(std::move(job), is_adapter ? std::vector{result} : std::vector<Path>());
  run(model, result);
}

int predict_only(const Job& job) {
  const int ranks = job.resources.device_memory.size() > 1 ? static_cast<int>(job.resources.device_memory.size())
                                                           : local_rank_count(job.resources);
  const Hardware node = probe_hardware(job, ranks);
  check_engine_runs(node);
  std::vector<Path> adapters = job.tuning.merged_adapters;
  adapters.insert(adapters.end(), job.tuning.adapters.begin(), job.tuning.adapters.end());
  Preparation model = open_model(job, std::move(adapters));
  check_judges_result(model.prepared());
  log_remarks(model.notes(), model.warnings());
  const Prediction prediction(model, node);
  log_remarks({}, prediction.questions_.warnings);
  prediction.run(model, job.output.dir);
  return kExitDone;
}

}  // namespace shardfit
