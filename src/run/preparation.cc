#include "run/preparation.h"

#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <set>

#include "arch/stop_tokens.h"
#include "base/error.h"
#include "base/text.h"
#include "checkpoint/checkpoint_folders.h"
#include "checkpoint/embedding_files.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/result_files.h"
#include "checkpoint/resume.h"
#include "checkpoint/side_files.h"
#include "checkpoint/unused_tensors.h"
#include "dataset/row_scan.h"
#include "dataset/spool.h"
#include "run/inputs.h"
#include "run/reference.h"
#include "run/row_checks.h"
#include "run/saved_tokens.h"
#include "templates/chat_template.h"
#include "tuning/formats.h"
#include "tuning/merged_adapters.h"
#include "tuning/modules.h"
#include "tuning/rope_scaling.h"
#include "tuning/score_head.h"
#include "tuning/tower_tuning.h"
#include "tuning/untrained_tokens.h"

namespace shardfit {
namespace {

std::vector<std::string> concatenated(std::vector<std::string> all, const std::vector<std::string>& second,
                                      const std::vector<std::string>& third) {
  all.insert(all.end(), second.begin(), second.end());
  all.insert(all.end(), third.begin(), third.end());
  return all;
}

// A run that began with the head tied goes on so, even if the files hold another head.
void fit_to_run(const Path& folder, Job& job, ModelSpec& spec) {
  const bool tied = !spec.head;
  fit_to_weights(folder, spec);
  if (!tied || !spec.head) return;
  const std::optional<EarlierRun> earlier = find_earlier_run(job);
  if (!earlier) return;
  const Fingerprint& saved = earlier->manifest.fingerprint;
  if (saved.base.contains(spec.head->name) || saved.trained.contains(spec.head->name)) return;
  const std::string warning = fmt::format(
      "{} was trained with the embedding as its head, and goes on so. A new run would use the model's own {}.",
      earlier->folder.string(), spec.head->name);
  if (std::ranges::count(job.warnings, warning) == 0) job.warnings.push_back(warning);
  spec.head.reset();
}

// A run that began on a model whose vectors cannot be followed goes on with those that its checkpoint describes.
void adopt_vectors(const Path& folder, Job& job) {
  try {
    adopt_embedding_model(folder, job.tuning.adapters, job);
  } catch (const UserError&) {
    const std::optional<EarlierRun> earlier = find_earlier_run(job);
    if (!earlier || !holds_embedding_model(earlier->folder)) throw;
    adopt_embedding_model(folder, {earlier->folder}, job);
    job.warnings.push_back(fmt::format(
        "{} was trained for the last token's vector, and goes on so, whatever the model's modules.json says.",
        earlier->folder.string()));
  }
}

// The weights may not have been downloaded yet. What is wrong with them is reported once they are needed.
void fit_to_weights_if_there(const Path& folder, Job& job, ModelSpec& spec) {
  try {
    ModelSpec fitted = spec;
    fit_to_run(folder, job, fitted);
    spec = std::move(fitted);
  } catch (const UserError&) {
    return;
  }
}

// A resumed run keeps its checkpoint's batch on any number of ranks, and so needs as many rows as it did.
void stream_as_before(Job& job) {
  if (job.data.streamed_samples == 0 || !keeps_data_position(job.resume)) return;
  if (const std::optional<EarlierRun> earlier = find_earlier_run(job)) {
    const BatchSettings& batch = earlier->manifest.batch;
    job.data.streamed_samples = batch.samples_in(job.batch.max_steps, batch.ranks);
  }
}

// All adapters are merged but the one that is trained, or used as it is.
void stack_adapters(Job& job) {
  TuningSettings& tuning = job.tuning;
  if (tuning.adapters.empty() || tuning.method != Method::kLora) return;
  add_base_adapters(tuning.adapters, job.model.name_or_path, job.warnings);
  const auto end = tuning.adapters.end() - (tuning.create_new_adapter ? 0 : 1);
  tuning.merged_adapters.assign(tuning.adapters.begin(), end);
  tuning.adapters.erase(tuning.adapters.begin(), end);
}

// A run goes on with the tensors that it began with.
bool resumes_with_frozen(const Job& job, const std::string& module) {
  const std::optional<EarlierRun> earlier = find_earlier_run(job);
  if (!earlier) return job.resume.from == ResumeSettings::From::kFolder && is_there(job.resume.folder);
  return std::ranges::none_of(earlier->manifest.fingerprint.trained,
                              [&](const auto& tensor) { return last_part(module_of(tensor.first)) == module; });
}

}  // namespace

Preparation::Preparation(Job job, Purpose purpose, const Options& options)
    : prepared_{std::move(job)}, purpose_(purpose), show_progress_(options.show_progress) {
  DataSettings& data = prepared_.job.data;
  prepared_.vectors_file = options.vectors_file;
  tuning_inputs_.frozen = options.frozen || !options.vectors_file.empty() || prepared_.job.evaluates_only;
  const std::optional<DataSettings> asked_data = adopt_saved_tokens(prepared_.job);
  const Path& folder = prepared_.model_folder = locate(prepared_.job.model, ModelFiles::kTokenizer, show_progress_);
  stored_ = read_scaled_model(folder, prepared_.job.tuning.adapters, prepared_.job);
  if (purpose == Purpose::kTrain) {
    if (!stored_.cannot_train.empty()) throw UserError(stored_.cannot_train);
    if (!tuning_inputs_.frozen && options.checks_output) check_output();
    if (show_progress_) {
      warn_if_superseded(folder);
      for (const Path& adapter : prepared_.job.tuning.adapters) warn_if_superseded(adapter);
    }
  }

  if (data.traits().gives_vector) {
    tuning_inputs_.unused_elements = stored_.head ? stored_.head->elements() : 0;
    stored_.head.reset();
    stored_.has_output = false;
    adopt_vectors(folder, prepared_.job);
  }
  if (data.traits().gives_score) give_score_head(stored_, prepared_.job.preference.score_in_model, folder);
  settle_cutoff();
  check_template();
  if (purpose == Purpose::kPlan) forget_absent_adapters();
  stack_adapters(prepared_.job);
  read_tokenizer();
  if (tokenizer_ && asked_data) check_adopted_tokens(*asked_data, data, tokenizer());
  if (purpose == Purpose::kPreview) prepared_.job.tuning = {};  // The rows are the same, whatever is trained.
  // Until the rows are read, the job's names may mean the tower's modules.
  stored_.reads_images = stored_.tower && !tuning_inputs_.frozen && !data.datasets.empty();
  described_ = stored_;
  if (purpose != Purpose::kPreview) fit_to_weights_if_there(folder, prepared_.job, stored_);
  tuning_inputs_.resumes_frozen_embedding =
      tuning_inputs_.tokens > 0 && resumes_with_frozen(prepared_.job, last_part(module_of(stored_.embedding.name)));
  tune();
}

void Preparation::check_output() const {
  const Job& job = prepared_.job;
  OutputSettings output = job.output;
  std::set<Path> inputs(job.tuning.adapters.begin(), job.tuning.adapters.end());
  inputs.insert(job.tuning.merged_adapters.begin(), job.tuning.merged_adapters.end());
  std::set<Path> files;
  for (const auto& [name, tensor] : prepared_.weights) files.insert(tensor.file);
  if (prepared_.reference) {
    for (const auto& [name, tensor] : *prepared_.reference) files.insert(tensor.file);
  }
  for (const Path& file : files) inputs.insert(std::filesystem::weakly_canonical(file).parent_path());
  if (continues_in_place(job)) {
    // Another trainer's finished result is not this run's to replace.
    output.overwrite |= is_own_checkpoint(job.resume.folder) || !holds_result(output.dir);
  } else if (job.resume.from == ResumeSettings::From::kFolder) {
    inputs.insert(job.resume.folder);
  }
  for (const Path& input : inputs) check_input_is_safe(output, input);
  check_output_folder(output, prepared_.model_folder);
}

// A job that writes a longer cutoff may mean to extend the context, and is warned if a row does.
void Preparation::settle_cutoff() {
  const Job& job = prepared_.job;
  int64_t& cutoff = prepared_.job.data.cutoff_len;
  const bool is_written = job.origins.contains(job.data.rules.cutoff_key);
  if (cutoff == 0 || (!is_written && !tuning_inputs_.frozen && cutoff > stored_.max_positions)) {
    cutoff = stored_.max_positions;
  }
}

// The name has no bearing on whether a job fits, and a plan is often made for a job of another trainer.
void Preparation::check_template() {
  if (purpose_ != Purpose::kPlan) return;  // The others need the template itself, and refuse the job then.
  try {
    check_template_name(prepared_.job.data);
  } catch (const UserError& error) {
    prepared_.job.warnings.push_back(fmt::format("`train` would refuse this job. {}", error.what()));
  }
}

void Preparation::forget_absent_adapters() {
  std::erase_if(prepared_.job.tuning.adapters, [this](const Path& folder) {
    if (std::error_code absent; std::filesystem::exists(folder, absent)) return false;
    prepared_.job.warnings.push_back(fmt::format(
        "{}: there is no such adapter here, so the plan is for a new one with the job's settings.", folder.string()));
    return true;
  });
}

void Preparation::read_tokenizer() {
  const DataSettings& data = prepared_.job.data;
  const TuningSettings& tuning = prepared_.job.tuning;
  const std::vector<Path>& adapters = tuning.adapters.empty() ? tuning.merged_adapters : tuning.adapters;
  // An adapter's tokenizer has the tokens that were added for it.
  const bool from_adapter = tuning_inputs_.frozen && !adapters.empty() && Tokenizer::exists_in(adapters.back());
  tokenizer_folder_ = plain_tokenizer_folder(from_adapter ? adapters.back() : prepared_.model_folder);

  const int64_t added = std::ssize(data.added_tokens) + std::ssize(data.added_special_tokens);
  const bool usable = Tokenizer::exists_in(tokenizer_folder_) && stored_.cannot_train.empty();
  if (purpose_ == Purpose::kPlan && (!usable || (data.datasets.empty() && added == 0))) {
    tuning_inputs_.tokens = added > 0 ? stored_.vocabulary + added : 0;
    return;
  }
  tokenizer_.emplace(tokenizer_folder_, data.added_tokens, data.added_special_tokens);
  if (!from_adapter && !adapters.empty()) keep_tokens_of(adapters.back());
  if (!tokenizer().new_tokens().empty()) tuning_inputs_.tokens = tokenizer().size();
}

// The adapter's tokenizer also has its last template's stop token, so the model's own is used wherever it will do.
void Preparation::keep_tokens_of(const Path& adapter) {
  const DataSettings& data = prepared_.job.data;
  Path folder = plain_tokenizer_folder(adapter);
  if (!Tokenizer::exists_in(folder)) return;
  Tokenizer saved(folder, data.added_tokens, data.added_special_tokens);
  for (int32_t id = 0; id < saved.size(); ++id) {
    const std::optional<std::string> token = saved.token_of(id);
    if (!token || token == tokenizer().token_of(id)) continue;
    prepared_.job.notes.push_back(
        fmt::format("the tokenizer in {} is used, because it has tokens of its own, such as {}.", adapter.string(),
                    in_quotes(*token)));
    tokenizer_ = std::move(saved);
    tokenizer_folder_ = std::move(folder);
    return;
  }
}

TunedModel Preparation::tuned_for(const Job& job) const {
  TuningSettings settings = job.tuning;
  if (!head_for_stopping_.empty()) settings.trained_whole.push_back(head_for_stopping_);
  TunedModel model = tune_model(stored_, settings, tuning_inputs_);
  choose_tower_rates(job, model);
  if (purpose_ != Purpose::kPreview) choose_formats(job, /*trains=*/!tuning_inputs_.frozen, model);
  return model;
}

void Preparation::tune() {
  Job& job = prepared_.job;
  if (job.compute_from_model) {
    job.compute = stored_.stored_dtype == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
  }
  tuned_ = tuned_for(job);
  prepared_.spec = tuned_.spec;
  prepared_.tuning = tuned_.tuning;
  prepared_.saved_frozen = tuned_.saved_frozen;
}

void Preparation::use_tower(bool used) {
  if (!stored_.tower || used == stored_.reads_images) return;
  stored_ = described_;
  stored_.reads_images = used;
  if (purpose_ != Purpose::kPreview) fit_to_weights_if_there(prepared_.model_folder, prepared_.job, stored_);
  tune();
}

void Preparation::read_data(int threads) {
  keep_mismatches(prepared_.job);
  Job& job = prepared_.job;
  Dataset& dataset = prepared_.dataset;
  if (job.evaluates_only) {
    dataset = load_evaluation(job.data, job.embedding, tokenizer(), facts(), threads);
    dataset.train = dataset.evaluation;  // The plan sizes its sweeps by these.
    dataset.train_examples = dataset.evaluation_examples;
  } else {
    stream_as_before(job);
    dataset = load_beside_saved_tokens(job, tokenizer(), facts(), threads,
                                       /*may_write=*/purpose_ == Purpose::kTrain && show_progress_);
  }
  if (stored_.tower) use_tower(workload().has_images());
  check_positions(prepared_.dataset);
  try {
    see_to_stopping();
  } catch (const UserError&) {
    return;  // The weights may not have been downloaded yet. find_weights() tries again.
  }
}

void Preparation::check_positions(Dataset& dataset) const {
  if (auto warning = rows_pass_positions(dataset, prepared_.job.data.rules, stored_.max_positions)) {
    dataset.warnings.push_back(*std::move(warning));
  }
}

// A frozen head cannot learn to give a stop token that the model has never seen, so the head is then trained too.
// Returns whether that is news.
bool Preparation::see_to_stopping() {
  Job& job = prepared_.job;
  const TensorSpec head = tuned_.spec.head.value_or(tuned_.spec.embedding);
  if (stopping_is_checked_ || tuning_inputs_.frozen || !stored_.has_output || prepared_.dataset.train.count() == 0 ||
      !tuned_.tuning.frozen.contains(head.name) || tuned_.from_adapter.contains(head.name)) {
    return false;
  }
  const std::vector<int32_t> untrained =
      find_untrained_tokens(index_weights(prepared_.model_folder, tuned_).at(head.name), stored_.hidden, tokenizer(),
                            learned_stop_ids(prepared_.dataset), read_stop_ids(prepared_.model_folder));
  stopping_is_checked_ = true;
  if (untrained.empty()) return false;

  const bool lora = job.tuning.method == Method::kLora;
  const std::string module = last_part(lora ? stored_.head_module : module_of(head.name));
  const std::string cause = fmt::format("the model has never been taught to write {}, which ends the answers",
                                        tokenizer().token_of(untrained.front()).value_or("its stop token"));
  if (job.tuning.method == Method::kFull || !job.tuning.adapters.empty() || resumes_with_frozen(job, module)) {
    job.warnings.push_back(fmt::format(
        "{}, and cannot learn to while {} is frozen, so it will not stop. Start a new run that trains that module.",
        cause, module));
    return false;
  }
  job.notes.push_back(fmt::format(
      "{}, so the job also trains {} whole. A `template` that ends answers with the model's eos would not need that.",
      cause, module));
  head_for_stopping_ = module;
  tune();
  return true;
}

void Preparation::read_texts(const Path& file, int threads) {
  prepared_.dataset = load_texts(file, prepared_.job.data, tokenizer(), facts(), threads);
  check_positions(prepared_.dataset);
}

bool Preparation::find_weights() {
  prepared_.model_folder = locate(prepared_.job.model, ModelFiles::kWeights, show_progress_);
  const ModelSpec before = stored_;
  const std::map<std::string, Format> packed = prepared_.tuning.packed;
  fit_to_run(prepared_.model_folder, prepared_.job, stored_);
  tune();
  const bool trains_more = see_to_stopping();
  prepared_.weights = index_weights(prepared_.model_folder, tuned_);
  prepared_.reference = index_reference(prepared_, tuned_, show_progress_);
  const auto names_differ =
      !std::ranges::equal(before.all_tensors(), stored_.all_tensors(), {}, &TensorSpec::name, &TensorSpec::name);
  return trains_more || names_differ || before.stored_dtype != stored_.stored_dtype ||
         packed != prepared_.tuning.packed;
}

void Preparation::make_side_files() {
  prepared_.side_files = shardfit::make_side_files(
      {prepared_.job, tuned_, prepared_.model_folder, tokenizer_folder_, &tokenizer(), &prepared_.dataset.chat});
  prepared_.unused = open_unused_tensors(prepared_);
  const Job& job = prepared_.job;
  if (job.tuning.merged_adapters.empty()) return;
  const std::string text = base_adapters_text(job.model.name_or_path, job.tuning.merged_adapters);
  const auto record = std::make_shared<const File>(nameless_file({}));
  record->write_at({0}, text.data(), {std::ssize(text)});
  prepared_.side_files.push_back({kBaseAdaptersFile, record});
}

void Preparation::release_tokenizer() {
  tokenizer_.reset();
  malloc_trim(0);  // Each forked rank would otherwise carry a copy of the heap that it left behind.
}

const Tokenizer& Preparation::tokenizer() const {
  if (!tokenizer_) invariant_broken("tokenizer_", __FILE__, __LINE__);
  return *tokenizer_;
}

ModelFacts Preparation::facts() const {
  ModelFacts facts = facts_of(prepared_.job, prepared_.spec, prepared_.model_folder);
  facts.shares_prompts = prepared_.spec.shares_prompts();
  facts.stop_ids = read_stop_ids(prepared_.model_folder);
  return facts;
}

Workload Preparation::workload() const { return workload_of(prepared_.dataset); }

std::vector<std::string> Preparation::notes() const {
  return concatenated(prepared_.job.notes, tuned_.notes, prepared_.dataset.notes);
}

std::vector<std::string> Preparation::warnings() const {
  return concatenated(prepared_.job.warnings, tuned_.warnings, prepared_.dataset.warnings);
}

}  // namespace shardfit
