// Checkpoints hold these names and values, so they stay as they are. A new field is null where it has its default.
#include "config/job_fields.h"

#include <map>

#include "base/redaction.h"
#include "base/text.h"
#include "config/field_list.h"

namespace shardfit {
namespace {

using config::FieldList;

Json only_if(bool applies, Json value) { return applies ? std::move(value) : Json(); }
Json names_or_null(const std::vector<std::string>& paths) { return only_if(!paths.empty(), public_names(paths)); }

void list_tuning(const TuningSettings& tuning, FieldList& all) {
  const bool lora = tuning.method == Method::kLora;
  const bool own = tuning.adapters.empty() || tuning.create_new_adapter;  // Otherwise the adapter's settings apply.
  const unsigned if_own = own ? kOnTuning : 0U;
  const std::string targets = !tuning.lora_target_regex.empty() ? tuning.lora_target_regex
                              : tuning.lora_targets.empty()     ? "all"
                                                                : join(tuning.lora_targets, ",");
  all.add_choice(kOnTuning, "finetuning_type", tuning.method, std::array{"full", "freeze", "lora"});
  all.add(if_own, "lora_rank", tuning.lora_rank, lora);
  all.add(if_own, "lora_alpha", tuning.lora_alpha, lora);
  all.add_as(if_own, "lora_target", only_if(lora, targets), tuning.lora_targets, tuning.lora_target_regex);
  all.add(if_own, "target_parameters", tuning.lora_parameters);
  all.add_flag(if_own, "use_rslora", tuning.rank_stabilized, lora);
  all.add(kOnTuning, "freeze_trainable_layers", tuning.trained_layers, tuning.method == Method::kFreeze);
  all.add(kOnTuning, "freeze_trainable_modules", tuning.trained_modules);
  all.add(if_own, "additional_target", tuning.trained_whole);
  all.add(kOnTuning, "freeze_parameters", tuning.frozen_prefixes);
  all.add(kOnTuning, "freeze_parameters_ratio", tuning.frozen_ratio, tuning.frozen_ratio > 0);
  all.add(kOnTuning, "trainable_parameters", tuning.trained_prefixes);
  all.add_as(kOnUpdate, "adapter_name_or_path", names_or_null({tuning.adapters.begin(), tuning.adapters.end()}),
             tuning.adapters);
  all.add_as(kOnUpdate, "merged_adapters",
             names_or_null({tuning.merged_adapters.begin(), tuning.merged_adapters.end()}), tuning.merged_adapters);
  all.add(kOnTuning, "freeze_parameters_regex", tuning.frozen_regex);
  all.add(kOnTuning, "trainable_parameters_regex", tuning.trained_regex);
  all.add_flag(kOnUpdate, "create_new_adapter", tuning.create_new_adapter, !tuning.adapters.empty());
  all.add(own ? kOnUpdate : 0U, "lora_dropout", tuning.lora_dropout, lora);
  all.add(kOnUpdate, "loraplus_lr_ratio", tuning.lora_b_rate, lora && tuning.lora_b_rate != 1);
  all.add_as(kOnUpdate, "quantization", only_if(tuning.base_format.packed(), name_of(tuning.base_format)),
             tuning.base_format);
  const double router_loss = tuning.router_loss.value_or(0);
  all.add_as(kOnUpdate, "moe_aux_loss_coef", only_if(router_loss > 0, router_loss), tuning.router_loss);
  all.add(kOnTuning, "freeze_vision_tower", tuning.freeze_tower, !tuning.freeze_tower);
  all.add(kOnTuning, "freeze_multi_modal_projector", tuning.freeze_merger, !tuning.freeze_merger);
  all.add_flag(kOnTuning, "freeze_language_model", tuning.freeze_language);
  all.add(kOnUpdate, "vit_lr", tuning.tower_lr);
  all.add(kOnUpdate, "aligner_lr", tuning.merger_lr);
  all.pass_over(tuning.deepstack_is_merger);  // It follows from the rules.
  all.close(tuning);
}

void list_selection(const DataSettings& data, FieldList& all) {
  const bool mixed = data.mixing != Mixing::kConcatenate;
  all.add_as(kOnSelection, "dataset", names_or_null(data.datasets), data.datasets);
  all.add_as(kOnSelection, "eval_dataset", names_or_null(data.evaluation_datasets), data.evaluation_datasets);
  all.add(kOnSelection, "columns", data.renamed_columns);
  all.add(kOnSelection, "val_size", data.val_size, data.val_size > 0);
  all.add(kOnSelection, "max_samples", data.max_samples);
  all.add_choice(kOnSelection, "mix_strategy", data.mixing,
                 std::array{"concat", "interleave_under", "interleave_over", "interleave_once"}, mixed);
  all.add(kOnSelection, "interleave_probs", data.interleave_probabilities, mixed);
  all.add_flag(kOnSelection, "dataset_shuffle", data.shuffle_on_load);
  all.add(kOnSelection, "data_seed", data.split_seed);
  all.add(kOnCache, "strict", data.strict);
  all.add(kOnSelection, "streaming_samples", data.streamed_samples, data.streamed_samples > 0);
  all.add(kOnSelection, "model_name", data.model_names);
  all.add(kOnSelection, "model_author", data.model_authors);
  all.add(kOnCache, "only evaluated", data.only_evaluated);
  all.pass_over(data.registries, data.hub, data.saved_tokens, data.dir, data.max_dropped_rows, data.overwrite_cache);
}

void list_images(const ImageSettings& images, FieldList& all) {
  all.add(kOnEncoding, "image_max_pixels", images.max_pixels);
  all.add(kOnEncoding, "image_min_pixels", images.min_pixels);
  all.add(kOnEncoding, "IMAGE_MAX_TOKEN_NUM", images.max_tokens);
  all.add(kOnEncoding, "IMAGE_MIN_TOKEN_NUM", images.min_tokens);
  all.add(kOnEncoding, "MAX_PIXELS", images.max_token_pixels);
  all.add(kOnEncoding, "MIN_PIXELS", images.min_token_pixels);
  all.add_flag(kOnCache, "allow_image_urls", images.fetches);
  all.pass_over(images.dir);
  all.close(images);
}

void list_encoding(const DataSettings& data, FieldList& all) {
  const bool chat = data.traits().has_answers;
  const std::optional<CustomTemplate>& own = data.custom_template;
  all.add_as(kOnEncoding, "stage", data.traits().stage, data.task);
  all.add(kOnEncoding, "template", data.template_name);
  all.add_as(kOnEncoding, "custom_template",
             own ? Json::array({own->prefix, own->system, own->user, own->assistant, own->stop}) : Json(), own);
  all.add(kOnEncoding, "agent_template", data.agent_template);
  all.add(kOnEncoding, "use_chat_template", data.use_chat_template, !data.use_chat_template);
  all.add_as(kOnEncoding, "default_system", data.default_system ? Json(redacted(*data.default_system)) : Json(),
             data.default_system);
  all.add(kOnEncoding, "prompt_name", data.prompt_name);
  all.add(kOnEncoding, "enable_thinking", data.enable_thinking, !data.enable_thinking);
  all.add(kOnEncoding, "cutoff_len", data.cutoff_len);
  all.add_choice(kOnEncoding, "truncation_strategy", data.overlong, std::array{"", "delete", "right", "left", "split"},
                 data.overlong != Overlong::kCutEachTurn);
  all.add(kOnEncoding, "packing", data.packing);
  all.add_flag(kOnEncoding, "packing_lowers_cutoff_len", data.packing_written);
  all.add_flag(kOnEncoding, "neat_packing", data.neat_packing);
  all.add(kOnEncoding, "packing_length", data.packing_length, data.packing_length > 0);
  all.add(kOnEncoding, "train_on_prompt", data.train_on_prompt, chat);
  all.add(kOnEncoding, "mask_history", data.mask_history, chat);
  all.add_as(kOnEncoding, "ignore_empty_think", only_if(!data.learn_empty_thoughts, true), data.learn_empty_thoughts);
  all.add(kOnEncoding, "preserve_thinking", data.preserve_thinking);
  all.add(kOnEncoding, "add_non_thinking_prefix", data.adds_empty_thoughts, !data.adds_empty_thoughts);
  all.add_as(kOnEncoding, "disable_ignore_empty_think", only_if(!data.hides_empty_thoughts, true),
             data.hides_empty_thoughts);
  all.add(kOnEncoding, "loss_scale_rules", data.weight_rules);
  all.add(kOnCache, "the block of KL rows", data.mismatch_block, data.traits().rows == RowForm::kRated);
  all.add(kOnEncoding, "add_tokens", data.added_tokens);
  all.add(kOnEncoding, "add_special_tokens", data.added_special_tokens);
  all.add_as(kOnCache, "the rules", data.rules.name, data.rules);
  all.add(kOnCache, "the prompt of each text", data.text_prompt);
  all.add(kOnCache, "rows as questions", data.as_questions);
}

void list_batch(const BatchSettings& batch, FieldList& all) {
  all.add(kOnBatch, "per_device_train_batch_size", batch.rows_per_rank);
  all.add(kOnBatch, "gradient_accumulation_steps", batch.accumulation);
  all.add_as(batch.ranks > 0 ? kOnBatch : 0U, "total_train_batch_size",
             batch.rows_per_rank * batch.accumulation * batch.ranks, batch.ranks);
  all.add(kOnLength, "max_steps", batch.max_steps, batch.max_steps > 0);
  all.add(kOnLength, "num_train_epochs", batch.epochs, batch.max_steps <= 0);
  all.add_as(kOnOrder, "disable_shuffling", !batch.shuffle, batch.shuffle);
  all.add(kOnOrder, "seed or data_seed", batch.shuffle_seed);
  all.add_as(kOnOrder, "group_by_length", batch.grouping != LengthGrouping::kNone, batch.grouping);
  all.add(kOnOrder, "dataloader_drop_last", batch.drop_last);
  all.add(kOnRanks, "the dropping of uneven rows", batch.drop_uneven);
  all.close(batch);
}

void list_update(const OptimizerSettings& optimizer, const ScheduleSettings& schedule, FieldList& all) {
  Json parameters;
  for (const auto& [name, number] : schedule.numbers) parameters[name] = number;
  for (const auto& [name, word] : schedule.words) parameters[name] = word;
  all.add(kOnUpdate, "learning_rate", optimizer.learning_rate);
  all.add(kOnUpdate, "lr_scheduler_type", schedule.type);
  all.add_as(kOnUpdate, "lr_scheduler_kwargs", std::move(parameters), schedule.numbers, schedule.words);
  all.add(kOnUpdate, "warmup_steps", schedule.warmup_steps, schedule.warmup_steps > 0);
  all.add(kOnUpdate, "warmup_ratio", schedule.warmup_ratio, schedule.warmup_steps <= 0);
  all.add(kOnUpdate, "adam_beta1", optimizer.beta1);
  all.add(kOnUpdate, "adam_beta2", optimizer.beta2);
  all.add(kOnUpdate, "adam_epsilon", optimizer.epsilon);
  all.add(kOnUpdate, "weight_decay", optimizer.weight_decay);
  all.add_flag(kOnUpdate, "decay_norms_and_biases", optimizer.decay_everything, optimizer.weight_decay > 0);
  all.add(kOnUpdate, "max_grad_norm", optimizer.max_grad_norm);
  all.add_as(kOnUpdate, "optim", only_if(optimizer.narrow_moments, "adamw_8bit"), optimizer.narrow_moments);
  all.close(optimizer);
  all.close(schedule);
}

void list_embedding(const EmbeddingSettings& embedding, bool embeds, FieldList& all) {
  const bool infonce = embeds && embedding.loss == EmbeddingLoss::kInfoNce;
  Json widths;
  for (const auto& [width, weight] : embedding.mrl_dims) widths[std::to_string(width)] = weight;
  all.add_choice(kOnUpdate | kOnCache, "loss_type", embedding.loss,
                 std::array{"infonce", "cosine_similarity", "contrastive", "online_contrastive"}, embeds);
  all.add(kOnUpdate, "infonce_temperature", embedding.temperature, infonce);
  all.add(kOnUpdate, "infonce_use_batch", embedding.use_batch, infonce);
  all.add_flag(kOnUpdate, "infonce_whole_step", embedding.whole_step, infonce);
  all.add(kOnUpdate | kOnCache, "infonce_hard_negatives", embedding.hard_negatives, infonce);
  all.add_flag(kOnUpdate, "infonce_mask_fake_negative", embedding.mask_fake_negatives, infonce);
  all.add(kOnUpdate, "infonce_fake_neg_margin", embedding.fake_negative_margin,
          infonce && embedding.mask_fake_negatives);
  all.add_flag(kOnUpdate, "infonce_include_qq", embedding.include_qq, infonce);
  all.add_flag(kOnUpdate, "infonce_include_dd", embedding.include_dd, infonce);
  all.add_as(kOnUpdate, "mrl_dims", std::move(widths), embedding.mrl_dims);
  all.pass_over(embedding.unit_vectors, embedding.vector_width);
  all.close(embedding);
}

void list_preference(const PreferenceSettings& preference, const TaskTraits& task, FieldList& all) {
  const bool on = task.compares_answers();
  const bool pairs = task.rows == RowForm::kPair;
  const bool rated = task.rows == RowForm::kRated;
  constexpr std::array kLosses = {"sigmoid", "hinge", "ipo", "orpo"};
  const char* loss = kLosses.at(static_cast<std::size_t>(preference.loss));
  if (preference.loss == PairLoss::kSigmoid && preference.per_token) loss = "simpo";
  all.add_as(kOnUpdate, "pref_loss", only_if(pairs && !task.gives_score, loss), preference.loss, preference.per_token);
  all.add_as(kOnUpdate, "reference_free", only_if(on && !task.gives_score && !preference.has_reference, true),
             preference.has_reference);
  all.add(kOnUpdate, "pref_beta", preference.beta, on && !task.gives_score);
  all.add(kOnUpdate, "simpo_gamma", preference.margin, preference.margin != 0);
  all.add(kOnUpdate, "dpo_label_smoothing", preference.label_smoothing, preference.label_smoothing != 0);
  all.add(kOnUpdate, "sft_loss_weight", preference.sft_weight, preference.sft_weight != 0);
  all.add(kOnUpdate, "center_rewards_coefficient", preference.centering, preference.centering != 0);
  all.add(kOnUpdate, "kto_chosen_weight", preference.desirable_weight, rated);
  all.add(kOnUpdate, "kto_rejected_weight", preference.undesirable_weight, rated);
  all.add_as(kOnUpdate, "ref_model",
             only_if(!preference.reference_model.empty(), public_name(preference.reference_model)),
             preference.reference_model);
  all.add_as(kOnUpdate, "ref_model_adapters",
             names_or_null({preference.reference_adapters.begin(), preference.reference_adapters.end()}),
             preference.reference_adapters);
  all.pass_over(preference.dropout, preference.sft_by_token, preference.takes_turns, preference.short_steps_count_less,
                preference.sums_kl, preference.score_in_model, preference.metrics);  // They follow from the rules.
  all.close(preference);
}

void list_sharding(const ZeroSettings& zero, const LossScaleSettings& scale, FieldList& all) {
  all.add(kOnRanks, "the ZeRO stage", zero.stage);
  all.add(kOnRanks, "zero_hpz_partition_size or mics_shard_size", zero.shard_ranks);
  all.add_as(kOnRanks, "offload_optimizer", Json::array({name_of(zero.optimizer_tier), zero.optimizer_ratio}),
             zero.optimizer_tier, zero.optimizer_ratio);
  all.add_as(kOnRanks, "offload_param", name_of(zero.parameter_tier), zero.parameter_tier);
  all.add_as(kOnRanks, "grad_accum_dtype", zero.gradient_dtype ? Json(name_of(*zero.gradient_dtype)) : Json(),
             zero.gradient_dtype);
  all.close(zero);
  all.add(kOnRanks, "loss_scale", scale.fixed);
  all.add(kOnRanks, "initial_scale_power", scale.initial_power);
  all.add(kOnRanks, "loss_scale_window", scale.window);
  all.add(kOnRanks, "hysteresis", scale.hysteresis);
  all.add(kOnRanks, "consecutive_hysteresis", scale.consecutive_hysteresis);
  all.add(kOnRanks, "min_loss_scale", scale.minimum);
  all.close(scale);
}

// Most members of these structs are a node's own affair, so only the others are listed.
void list_course(const Job& job, FieldList& all) {
  const auto text_of = [](const Cadence& cadence) {
    return cadence.unit == Cadence::Unit::kSteps ? Json(cadence.steps)
                                                 : Json(cadence.unit == Cadence::Unit::kEpoch ? "epoch" : "never");
  };
  const OutputSettings& output = job.output;
  const std::initializer_list<std::pair<const char*, Json>> values = {
      {"--placement", job.resources.exact_placement ? "exact" : "auto"},
      {"--silence-timeout", job.resources.silence_seconds},
      {"gradient_checkpointing", job.resources.recompute},
      {"eval_steps", text_of(output.evaluate)},
      {"eval_on_start", output.evaluate_at_start},
      {"eval_delay", output.evaluation_delay},
      {"save_strategy best", output.save_best},
      {"max_epochs", output.most_epochs},
      {"do_eval", output.evaluate_at_end},
      {"save_steps", text_of(output.save)},
      {"save_only_model", output.save_only_model},
      {"load_best_model_at_end", output.load_best_at_end},
      {"metric_for_best_model", output.best_metric},
      {"greater_is_better", output.greater_is_better},
      {"the patience of early stopping", output.early_stopping_patience},
      {"resume_only_model", job.resume.only_model},
      {"ignore_data_skip", job.resume.ignore_data_skip}};
  for (const auto& [name, value] : values) all.add_as(kOnRanks, name, value);
  all.pass_over(job.resources, job.output, job.resume);
}

}  // namespace

Json job_fields(const Job& job, unsigned bearings) {
  FieldList all(bearings);
  list_tuning(job.tuning, all);
  list_selection(job.data, all);
  list_encoding(job.data, all);
  list_images(job.data.images, all);
  all.close(job.data);
  list_batch(job.batch, all);
  list_update(job.optimizer, job.schedule, all);
  list_embedding(job.embedding, job.data.task == Task::kEmbedding, all);
  list_preference(job.preference, job.data.traits(), all);
  list_sharding(job.zero, job.loss_scale, all);
  list_course(job, all);
  all.add(kOnUpdate, "seed", job.seed);
  const std::string& scaling = job.model.rope_scaling.parameters;
  all.add_as(kOnUpdate, "rope_scaling", only_if(!scaling.empty(), scaling));
  all.add_as(kOnPrecision, "compute_dtype", name_of(job.compute), job.compute, job.compute_from_model);
  all.add(kOnRanks, "do_train", job.trains);
  all.add(kOnRanks, "do_eval without do_train", job.evaluates_only);
  all.add(kOnRanks, "do_predict", job.predicts);
  all.pass_over(job.model, job.generation, job.origins, job.given, job.files, job.notes, job.warnings);
  all.close(job);
  return all.take();
}

Json job_settings(const Job& job, int ranks) {
  Job on_ranks = job;
  on_ranks.batch.ranks = job.batch.batch_ranks(ranks);
  Json all = Json::object();
  for (const Bearing each : {kOnTuning, kOnSelection, kOnEncoding, kOnBatch, kOnLength, kOnUpdate, kOnPrecision}) {
    all.update(job_fields(on_ranks, each));
  }
  return all;
}

std::string key_of(const Job& job, std::string_view name) {
  static const std::map<std::string_view, std::string_view> kSwiftKeys = {
      {"adapter_name_or_path", "adapters"},
      {"add_special_tokens", "new_special_tokens"},
      {"additional_target", "modules_to_save"},
      {"cutoff_len", "max_length"},
      {"default_system", "system"},
      {"finetuning_type", "tuner_type"},
      {"freeze_language_model", "freeze_llm"},
      {"freeze_multi_modal_projector", "freeze_aligner"},
      {"freeze_vision_tower", "freeze_vit"},
      {"image_max_pixels", "max_pixels"},
      {"dpo_label_smoothing", "label_smoothing"},
      {"kto_chosen_weight", "desirable_weight"},
      {"kto_rejected_weight", "undesirable_weight"},
      {"pref_beta", "beta"},
      {"pref_loss", "loss_type"},
      {"ref_model_adapters", "ref_adapters"},
      {"lora_target", "target_modules"},
      {"loraplus_lr_ratio", "lorap_lr_ratio"},
      {"model_name_or_path", "model"},
      {"quantization_bit", "quant_bits"},
      {"quantization_method", "quant_method"},
      {"val_size", "split_dataset_ratio"}};
  const auto found = kSwiftKeys.find(name);
  return std::string(job.data.rules == DataRules::kSwift && found != kSwiftKeys.end() ? found->second : name);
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
