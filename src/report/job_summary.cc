#include "report/job_summary.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace shardfit {
namespace {

bool is_hub_id(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-_./").find(c) != std::string_view::npos;
  };
  return !name.empty() && std::isalnum(static_cast<unsigned char>(name.front())) != 0 &&
         std::ranges::count(name, '/') <= 1 && std::ranges::all_of(name, allowed);
}

// Also drops what a web address has after its path, where a key may be.
std::string last_part(std::string_view path) {
  if (path.find("://") != std::string_view::npos) path = path.substr(0, path.find('?'));
  const std::vector<std::string> parts = split_list(path, '/');
  return parts.empty() ? "" : parts.back();
}

template <typename Enum, std::size_t kCount>
const char* pick(Enum value, const std::array<const char*, kCount>& names) {
  return names.at(static_cast<std::size_t>(value));
}

void add_tuning(const TuningSettings& tuning, Json& all) {
  all["finetuning_type"] = pick(tuning.method, std::array{"full", "freeze", "lora"});
  if (tuning.method == Method::kLora) {
    all["lora_rank"] = tuning.lora_rank;
    all["lora_alpha"] = tuning.lora_alpha;
    all["lora_dropout"] = tuning.lora_dropout;
    all["lora_target"] = tuning.lora_targets.empty() ? "all" : join(tuning.lora_targets, ",");
    if (!tuning.lora_target_regex.empty()) all["lora_target"] = tuning.lora_target_regex;
    if (tuning.rank_stabilized) all["use_rslora"] = true;
    if (tuning.lora_b_rate != 1) all["loraplus_lr_ratio"] = tuning.lora_b_rate;
  }
  if (tuning.method == Method::kFreeze) all["freeze_trainable_layers"] = tuning.trained_layers;
  all["freeze_trainable_modules"] = tuning.trained_modules;
  all["additional_target"] = tuning.trained_whole;
  all["freeze_parameters"] = tuning.frozen_prefixes;
  if (tuning.frozen_ratio > 0) all["freeze_parameters_ratio"] = tuning.frozen_ratio;
  all["trainable_parameters"] = tuning.trained_prefixes;
  all["adapter_name_or_path"] = public_names({tuning.adapters.begin(), tuning.adapters.end()});
}

void add_data(const DataSettings& data, Json& all) {
  all["dataset"] = public_names(data.datasets);
  all["eval_dataset"] = public_names(data.evaluation_datasets);
  if (data.val_size > 0) all["val_size"] = data.val_size;
  if (data.max_samples) all["max_samples"] = *data.max_samples;
  if (data.mixing != Mixing::kConcatenate) {
    all["mix_strategy"] = pick(data.mixing, std::array{"concat", "interleave_under", "interleave_over"});
    all["interleave_probs"] = data.interleave_probabilities;
  }
  if (!data.template_name.empty()) all["template"] = data.template_name;
  if (data.default_system) all["default_system"] = *data.default_system;
  all["cutoff_len"] = data.cutoff_len;
  all["packing"] = data.packing;
  if (data.task == Task::kChat) {
    all["train_on_prompt"] = data.train_on_prompt;
    all["mask_history"] = data.mask_history;
  }
  all["add_tokens"] = data.added_tokens;
  all["add_special_tokens"] = data.added_special_tokens;
}

void add_embedding(const EmbeddingSettings& embedding, Json& all) {
  all["loss_type"] =
      pick(embedding.loss, std::array{"infonce", "cosine_similarity", "contrastive", "online_contrastive"});
  if (embedding.loss == EmbeddingLoss::kInfoNce) {
    all["infonce_temperature"] = embedding.temperature;
    all["infonce_use_batch"] = embedding.use_batch;
    if (embedding.hard_negatives) all["infonce_hard_negatives"] = *embedding.hard_negatives;
  }
  for (const auto& [width, weight] : embedding.mrl_dims) all["mrl_dims"][std::to_string(width)] = weight;
}

void add_steps(const Job& job, int ranks, Json& all) {
  const BatchSettings& batch = job.batch;
  all["per_device_train_batch_size"] = batch.rows_per_rank;
  all["gradient_accumulation_steps"] = batch.accumulation;
  all["total_train_batch_size"] = batch.rows_per_rank * batch.accumulation * ranks;
  if (batch.max_steps > 0) {
    all["max_steps"] = batch.max_steps;
  } else {
    all["num_train_epochs"] = batch.epochs;
  }
  all["learning_rate"] = job.optimizer.learning_rate;
  all["lr_scheduler_type"] = job.schedule.type;
  for (const auto& [name, number] : job.schedule.numbers) all["lr_scheduler_kwargs"][name] = number;
  if (job.schedule.warmup_steps > 0) {
    all["warmup_steps"] = job.schedule.warmup_steps;
  } else {
    all["warmup_ratio"] = job.schedule.warmup_ratio;
  }
  all["adam_beta1"] = job.optimizer.beta1;
  all["adam_beta2"] = job.optimizer.beta2;
  all["adam_epsilon"] = job.optimizer.epsilon;
  all["weight_decay"] = job.optimizer.weight_decay;
  all["max_grad_norm"] = job.optimizer.max_grad_norm;
  all["seed"] = job.seed;
}

}  // namespace

std::optional<std::string> hub_id(const ModelSettings& model) {
  constexpr std::string_view kCached = "models--";
  std::string name = model.name_or_path;
  if (name.starts_with("hf://")) name.erase(0, 5);
  const Path cache_entry = Path(name + "/").parent_path().parent_path().parent_path();  // Above snapshots/<commit>.
  std::error_code ignored;
  if (cache_entry.filename().string().starts_with(kCached)) {
    name = cache_entry.filename().string().substr(kCached.size());
    if (const std::size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  } else if (std::filesystem::exists(name, ignored)) {
    return std::nullopt;
  }
  return is_hub_id(name) ? std::optional(name) : std::nullopt;
}

std::string base_name(const ModelSettings& model) { return hub_id(model).value_or(last_part(model.name_or_path)); }

std::string folder_name(const Path& folder) {
  const Path whole = (absolute(folder) / "").lexically_normal().parent_path();
  const std::string name = whole.filename();
  const std::vector<std::string> parts = split_list(name, '-');
  const bool is_version = parts.size() == 3 && name.starts_with('v') && parse_integer(parts[0].substr(1)) &&
                          parse_integer(parts[1]) && parse_integer(parts[2]);
  return is_version || name.starts_with("checkpoint-") ? folder_name(whole.parent_path()) + "/" + name : name;
}

std::string run_name(const OutputSettings& output) {
  const bool is_path = output.run_name.starts_with('/') || output.run_name == output.dir.string();
  return output.run_name.empty() || is_path ? folder_name(output.dir) : output.run_name;
}

std::vector<std::string> public_names(const std::vector<std::string>& paths) {
  std::vector<std::string> names(paths.size());
  std::ranges::transform(paths, names.begin(), last_part);
  return names;
}

Json resolved_settings(const Job& job, const Plan& plan) {
  Json all = {{"model_name_or_path", base_name(job.model)}};
  if (job.model.revision != "main") all["model_revision"] = job.model.revision;
  all["stage"] = pick(job.data.task, std::array{"sft", "pt", "embedding"});
  add_tuning(job.tuning, all);
  add_data(job.data, all);
  if (job.data.task == Task::kEmbedding) add_embedding(job.embedding, all);
  add_steps(job, plan.placement.ranks, all);
  all["compute_dtype"] = name_of(plan.placement.compute);
  all["gradient_dtype"] = name_of(plan.placement.gradient);
  all["zero_stage"] = plan.placement.stage;
  all["ranks"] = plan.placement.ranks;

  Json shown;
  for (const auto& [key, value] : all.items()) {
    if (!value.is_array() || !value.empty()) shown[key] = value;
  }
  return shown;
}

}  // namespace shardfit
