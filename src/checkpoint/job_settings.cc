#include "checkpoint/job_settings.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/redaction.h"
#include "base/text.h"

namespace shardfit {
namespace {

template <typename Enum, std::size_t kCount>
const char* pick(Enum value, const std::array<const char*, kCount>& names) {
  return names.at(static_cast<std::size_t>(value));
}

Json only_if(bool applies, Json value) { return applies ? std::move(value) : Json(); }
Json unless_empty(Json list) { return list.empty() ? Json() : std::move(list); }
Json given_text(const std::string& text) { return only_if(!text.empty(), text); }

template <class Value>
Json given_value(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

void add_embedding(const Job& job, Json& all) {
  const EmbeddingSettings& embedding = job.embedding;
  const bool embeds = job.data.task == Task::kEmbedding;
  const bool infonce = embeds && embedding.loss == EmbeddingLoss::kInfoNce;
  all["loss_type"] = only_if(
      embeds, pick(embedding.loss, std::array{"infonce", "cosine_similarity", "contrastive", "online_contrastive"}));
  all["infonce_temperature"] = only_if(infonce, embedding.temperature);
  all["infonce_use_batch"] = only_if(infonce, embedding.use_batch);
  all["infonce_whole_step"] = only_if(infonce && embedding.whole_step, true);
  all["infonce_hard_negatives"] = only_if(infonce, given_value(embedding.hard_negatives));
  all["infonce_mask_fake_negative"] = only_if(infonce && embedding.mask_fake_negatives, true);
  all["infonce_fake_neg_margin"] = only_if(infonce && embedding.mask_fake_negatives, embedding.fake_negative_margin);
  all["infonce_include_qq"] = only_if(infonce && embedding.include_qq, true);
  all["infonce_include_dd"] = only_if(infonce && embedding.include_dd, true);
  Json& widths = all["mrl_dims"];
  for (const auto& [width, weight] : embedding.mrl_dims) widths[std::to_string(width)] = weight;
}

}  // namespace

Json tuning_settings(const Job& job) {
  const TuningSettings& tuning = job.tuning;
  const bool lora = tuning.method == Method::kLora;
  const std::string targets = !tuning.lora_target_regex.empty() ? tuning.lora_target_regex
                              : tuning.lora_targets.empty()     ? "all"
                                                                : join(tuning.lora_targets, ",");
  Json all;
  all["finetuning_type"] = pick(tuning.method, std::array{"full", "freeze", "lora"});
  all["lora_rank"] = only_if(lora, tuning.lora_rank);
  all["lora_alpha"] = only_if(lora, tuning.lora_alpha);
  all["lora_target"] = only_if(lora, targets);
  all["use_rslora"] = only_if(lora && tuning.rank_stabilized, true);
  all["freeze_trainable_layers"] = only_if(tuning.method == Method::kFreeze, tuning.trained_layers);
  all["freeze_trainable_modules"] = unless_empty(tuning.trained_modules);
  all["additional_target"] = unless_empty(tuning.trained_whole);
  all["freeze_parameters"] = unless_empty(tuning.frozen_prefixes);
  all["freeze_parameters_ratio"] = only_if(tuning.frozen_ratio > 0, tuning.frozen_ratio);
  all["trainable_parameters"] = unless_empty(tuning.trained_prefixes);
  if (!tuning.adapters.empty()) {  // The adapter's own apply.
    for (const char* key : {"lora_rank", "lora_alpha", "lora_target", "use_rslora", "additional_target"})
      all.erase(key);
  }
  return all;
}

Json selection_settings(const Job& job) {
  const DataSettings& data = job.data;
  const bool mixed = data.mixing != Mixing::kConcatenate;
  Json all;
  all["dataset"] = unless_empty(public_names(data.datasets));
  all["eval_dataset"] = unless_empty(public_names(data.evaluation_datasets));
  all["columns"] = unless_empty(data.renamed_columns);
  all["val_size"] = only_if(data.val_size > 0, data.val_size);
  all["max_samples"] = given_value(data.max_samples);
  all["mix_strategy"] = only_if(mixed, pick(data.mixing, std::array{"concat", "interleave_under", "interleave_over"}));
  all["interleave_probs"] = only_if(mixed, unless_empty(data.interleave_probabilities));
  all["dataset_shuffle"] = only_if(data.shuffle_on_load, true);
  all["data_seed"] = data.split_seed;
  return all;
}

Json encoding_settings(const Job& job) {
  const DataSettings& data = job.data;
  const bool chat = data.task == Task::kChat;
  Json all;
  all["stage"] = pick(data.task, std::array{"sft", "pt", "embedding"});
  all["template"] = given_text(data.template_name);
  Json& own = all["custom_template"];
  if (const std::optional<CustomTemplate>& parts = data.custom_template) {
    own = Json::array({parts->prefix, parts->system, parts->user, parts->assistant, parts->stop});
  }
  all["agent_template"] = given_text(data.agent_template);
  all["use_chat_template"] = only_if(!data.use_chat_template, false);
  all["default_system"] = only_if(data.default_system.has_value(), redacted(data.default_system.value_or("")));
  all["prompt_name"] = given_text(data.prompt_name);
  all["enable_thinking"] = only_if(!data.enable_thinking, false);
  all["cutoff_len"] = data.cutoff_len;
  all["truncation_strategy"] = only_if(data.overlong != Overlong::kCutEachTurn,
                                       pick(data.overlong, std::array{"", "delete", "right", "left", "split"}));
  all["packing"] = data.packing;
  all["packing_lowers_cutoff_len"] = only_if(data.rules == DataRules::kLlamaFactory && data.packing_written, true);
  all["neat_packing"] = only_if(data.neat_packing, true);
  all["packing_length"] = only_if(data.packing_length > 0, data.packing_length);
  all["train_on_prompt"] = only_if(chat, data.train_on_prompt);
  all["mask_history"] = only_if(chat, data.mask_history);
  all["ignore_empty_think"] = only_if(!data.learn_empty_thoughts, true);
  all["add_tokens"] = unless_empty(data.added_tokens);
  all["add_special_tokens"] = unless_empty(data.added_special_tokens);
  return all;
}

Json length_settings(const Job& job) {
  Json all;
  all["max_steps"] = only_if(job.batch.max_steps > 0, job.batch.max_steps);
  all["num_train_epochs"] = only_if(job.batch.max_steps <= 0, job.batch.epochs);
  return all;
}

Json update_settings(const Job& job) {
  const TuningSettings& tuning = job.tuning;
  const ScheduleSettings& schedule = job.schedule;
  const bool lora = tuning.method == Method::kLora;
  Json all;
  all["adapter_name_or_path"] = unless_empty(public_names({tuning.adapters.begin(), tuning.adapters.end()}));
  all["learning_rate"] = job.optimizer.learning_rate;
  all["lr_scheduler_type"] = schedule.type;
  Json& parameters = all["lr_scheduler_kwargs"];
  for (const auto& [name, number] : schedule.numbers) parameters[name] = number;
  for (const auto& [name, word] : schedule.words) parameters[name] = word;
  all["warmup_steps"] = only_if(schedule.warmup_steps > 0, schedule.warmup_steps);
  all["warmup_ratio"] = only_if(schedule.warmup_steps <= 0, schedule.warmup_ratio);
  all["adam_beta1"] = job.optimizer.beta1;
  all["adam_beta2"] = job.optimizer.beta2;
  all["adam_epsilon"] = job.optimizer.epsilon;
  all["weight_decay"] = job.optimizer.weight_decay;
  all["decay_norms_and_biases"] = only_if(job.optimizer.decay_everything && job.optimizer.weight_decay > 0, true);
  all["max_grad_norm"] = job.optimizer.max_grad_norm;
  if (tuning.adapters.empty()) all["lora_dropout"] = only_if(lora, tuning.lora_dropout);
  all["loraplus_lr_ratio"] = only_if(lora && tuning.lora_b_rate != 1, tuning.lora_b_rate);
  add_embedding(job, all);
  all["seed"] = job.seed;
  return all;
}

Json job_settings(const Job& job, int ranks) {
  const BatchSettings& batch = job.batch;
  Json all = tuning_settings(job);
  all.update(selection_settings(job));
  all.update(encoding_settings(job));
  all["per_device_train_batch_size"] = batch.rows_per_rank;
  all["gradient_accumulation_steps"] = batch.accumulation;
  all["total_train_batch_size"] = batch.rows_per_rank * batch.accumulation * batch.batch_ranks(ranks);
  all.update(length_settings(job));
  all.update(update_settings(job));
  all["compute_dtype"] = name_of(job.compute);
  return all;
}

std::string public_name(std::string_view path) {
  if (path.find("://") != std::string_view::npos) path = path.substr(0, path.find('?'));
  const std::vector<std::string> parts = split_list(path, '/');
  return parts.empty() ? "" : redacted(parts.back());
}

std::vector<std::string> public_names(const std::vector<std::string>& paths) {
  std::vector<std::string> names(paths.size());
  std::ranges::transform(paths, names.begin(), public_name);
  return names;
}

}  // namespace shardfit
