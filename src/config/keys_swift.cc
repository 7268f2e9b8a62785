// The keys of ms-swift 4, with the spellings of versions 2 and 3.
#include <algorithm>

#include "config/image_keys.h"
#include "config/keys.h"
#include "config/publishing.h"
#include "config/quantization.h"

namespace shardfit::config {
namespace {

Key words_key(std::string_view name, std::string_view fallback, std::string_view meaning) {
  return {name, Type::kWords, fallback, meaning};
}

std::vector<Section> honoured_swift_keys(bool pretraining) {
  return {
      {"Model and method",
       {
           text_key("model", "", "A model folder, or its id on a hub. Required.").formerly("model_id_or_path"),
           text_key("model_revision", "main", "The branch, tag or commit of a Hugging Face id."),
           text_key("model_type", "",
                    "Sets the template, where the type has only one. The architecture comes from config.json."),
           choice_key("task_type", "causal_lm", "What is learned", "causal_lm embedding",
                      "seq_cls reranker generative_reranker"),
           choice_key("tuner_type", "lora", "What is trained", "lora full",
                      "longlora adalora llamapro adapter vera boft fourierft reft bone ia3 lora_llm")
               .formerly("train_type sft_type"),
           choice_key("torch_dtype", "auto", "The precision, if neither bf16 nor fp16 is on. auto is the model's",
                      "auto bfloat16 bf16 float32 fp32 float16 fp16")
               .formerly("dtype"),
           flag_key("gradient_checkpointing",
                    "With placement: exact, recompute all activations. Otherwise the planner keeps as many as fit.",
                    "true")
               .formerly("activation_checkpointing"),
           number_key("router_aux_loss_coef", "0", kNotNegative, "The weight of the router's auxiliary loss."),
           flag_key("add_version", "Write into a new folder v<k>-<time> inside output_dir.", "true")
               .formerly("add_output_dir_suffix"),
           {"model_kwargs", Type::kAnything, "",
            "A map that stands for environment variables. Those of InfoNCE and of images are read."},
           flag_key("resume_only_model",
                    "Resume a checkpoint's weights and its place in the data, but not its optimizer."),
           number_key("early_stop_interval", "0", whole_numbers(0, 1e6),
                      "If positive, stop after this many checkpoints in a row without a better metric."),
           choice_key("acc_strategy", "token", "With seq, the log also has the share of samples that are all right",
                      "token seq"),
           number_key("max_epochs", "0", whole_numbers(0, 1e6),
                      "If positive, stop after this many epochs, wherever the schedule is."),
           flag_key("ignore_args_error", "An unknown key is a warning, not an error."),
       }},
      {"LoRA and freezing",
       {
           number_key("lora_rank", "8", kLoraRank, "The rank of each adapter."),
           number_key("lora_alpha", "32", kPositive, "An adapter is scaled by this / lora_rank."),
           number_key("lora_dropout", "0.05", kBelowOne, "Dropout on an adapter's input.").formerly("lora_dropout_p"),
           words_key("target_modules", "all-linear", "The modules that get an adapter. all-linear leaves out the head.")
               .formerly("lora_target_modules"),
           text_key("target_regex", "", "A regular expression for their whole names. Wins over target_modules.")
               .formerly("lora_target_regex"),
           words_key("target_parameters", "",
                     "Further targets, such as mlp.experts.gate_up_proj mlp.experts.down_proj."),
           words_key("modules_to_save", "", "Modules that are trained whole, beside the adapters.")
               .formerly("lora_modules_to_save"),
           flag_key("use_rslora", "Scale by lora_alpha / the root of lora_rank."),
           number_key("lorap_lr_ratio", "1", kPositive, "LoRA+: multiplies the learning rate of each B matrix.")
               .formerly("lora_lr_ratio"),
           words_key("adapters", "", "The folder of an adapter to start from."),
           words_key("freeze_parameters", "", "With full, tensors whose names start with one of these are frozen."),
           number_key("freeze_parameters_ratio", "0", kShare,
                      "With full, this share of the weights, the first, is frozen."),
           text_key("freeze_parameters_regex", "", "With full, tensors in whose names this is found are frozen."),
           text_key("trainable_parameters_regex", "", "Those in whose names this is found are trained all the same."),
           words_key("trainable_parameters", "", "Starts of names that are trained all the same.")
               .formerly("additional_trainable_parameters"),
       }},
      quantization_keys(/*is_swift=*/true),
      image_keys(/*is_swift=*/true),
      {"Data",
       {
           words_key("dataset", "",
                     "Files, folders, or ids on a hub. NAME:SUBSET@SPLIT#N chooses a part, and draws N rows."),
           words_key("custom_train_dataset_path", "", "More of them."),
           words_key("custom_dataset_info", "", "JSON files that give data sets names, columns and subsets."),
           words_key("cached_dataset", "",
                     "Folders of rows from `swift export --to_cached_dataset`, before dataset's."),
           words_key("cached_val_dataset", "", "The same, to evaluate on."),
           words_key("model_name", "", "For the self-cognition data: one name, or the Chinese and the English one."),
           words_key("model_author", "", "The same."),
           words_key("val_dataset", "", "As dataset, to evaluate on. Wins over split_dataset_ratio.")
               .formerly("custom_val_dataset_path"),
           number_key("split_dataset_ratio", "0", kBelowOne,
                      "The share of each data set that is held out for evaluation.")
               .formerly("dataset_test_ratio"),
           number_key("train_dataset_sample", "-1", whole_numbers(-1),
                      "If positive, use only this many rows, the first, of the one data set."),
           {"columns", Type::kAnything, "", "A map from the names of columns to the names that they should have."},
           flag_key("strict", "A bad row is an error, not a warning."),
           flag_key("dataset_shuffle", "Shuffle the rows when they are read.", "true"),
           flag_key("train_dataloader_shuffle", "Shuffle them in each epoch.", "true"),
           words_key("interleave_prob", "", "Interleave the data sets, with these chances of drawing from each."),
           choice_key("stopping_strategy", "first_exhausted", "When interleaving ends",
                      "first_exhausted all_exhausted"),
           text_key("template", "", "The chat template, if not the model's own.").formerly("template_type"),
           choice_key("template_backend", "swift", "With jinja, the model's own template is used", "swift jinja"),
           flag_key("use_chat_template", "If false, texts are tokenised bare.", pretraining ? "false" : "true"),
           {"system", Type::kProse, "",
            "The system text of rows that have none, or a .txt file that holds it. \\n is a line break."},
           text_key("loss_scale", pretraining ? "all" : "default",
                    "Learn the answers (default), the last one (last_round) or all. Add rules with +: "
                    "ignore_empty_think, ignore_think_prefix, react, hermes, qwen, agentflan or alpha_umi."),
           flag_key("add_non_thinking_prefix", "A hybrid model's answer without a thought gets an empty one.", "true"),
           flag_key("disable_ignore_empty_think", "That empty thought is learned, unless loss_scale says otherwise."),
           flag_key("preserve_thinking",
                    "Whether earlier answers keep their thoughts. If not given, they lose them with last_round.", ""),
           number_key("max_length", "", whole_numbers(-1, 1e7),
                      "The tokens of the longest sample, if not the model's limit."),
           number_key("max_model_len", "", whole_numbers(-1, 1e7),
                      "The default of max_length, and the length that rope_scaling is to reach."),
           choice_key("truncation_strategy", "delete",
                      "Whether a longer sample is dropped, cut on that side, or cut into pieces",
                      "delete left truncation_left right split"),
           flag_key("packing", "Join samples into sequences, which a batch then counts. They never see each other."),
           number_key("packing_length", "", whole_numbers(1, 1e7), "The tokens of such a sequence, if not max_length."),
           words_key("new_special_tokens", "", "Special tokens to add, or .txt files of them."),
       }},
      {"Embedding models (each infonce key is also read from its environment variable, in capitals)",
       {
           choice_key("loss_type", "", "The loss; for an embedding model, infonce if not given",
                      "infonce cosine_similarity contrastive online_contrastive cross_entropy", "*"),
           text_key("prompt_name", "", "Which of the model's own prompts is put before each text, if not its default."),
           {"mrl_dims", Type::kAnything, "",
            "A map from the lengths of prefixes of the vector to the weights of their losses."},
           number_key("infonce_temperature", "0.1", kPositive, "Divides the similarities."),
           flag_key("infonce_use_batch",
                    "The texts of the other rows of a micro-batch, on all ranks, are negatives too.", "true"),
           flag_key("infonce_whole_step", "So are those of the step's other micro-batches."),
           number_key("infonce_hard_negatives", "", whole_numbers(0, 65536),
                      "Give each row exactly this many of its own negatives."),
           flag_key("infonce_mask_fake_negative",
                    "Leave out a negative that is more similar than the positive, by the margin."),
           number_key("infonce_fake_neg_margin", "0.1", {.low = -2}, "That margin."),
           flag_key("infonce_include_qq", "The other anchors are negatives too."),
           flag_key("infonce_include_dd", "So are the similarities of the positive to the other documents."),
       }},
  };
}

// Where ms-swift departs from the Trainer. An empty default follows from other keys.
struct Departure {
  std::string_view name;
  std::string_view fallback;
  std::string_view meaning{};  // Empty: the same.
  std::string_view other_names{};
};

constexpr Departure kDepartures[] = {
    {"per_device_train_batch_size", "1", "", "batch_size"},
    {"gradient_accumulation_steps", "", "If not given, the least that gives a step 16 samples."},
    {"data_seed", "42", "Seeds sampling, the held-out split and the order of rows.", "dataset_seed"},
    {"learning_rate", "", "The peak rate. If not given, 1e-5 for full and 1e-4 for lora."},
    {"adam_beta2", "0.95"},
    {"weight_decay", "0.1"},
    {"lr_scheduler_type", "cosine"},
    {"output_dir", "", "Where the run goes, if not in output/<the model's name>."},
    {"logging_steps", "5"},
    {"logging_first_step", "true"},
    {"eval_strategy", "", "When to evaluate, if there are rows for it; as save_strategy if not given"},
    {"eval_steps", "", "Steps between evaluations, if not save_steps. Below 1, a share."},
    {"bf16", "false", "Compute in bfloat16, with fp32 master weights."},
    {"save_only_model", "false", "", "only_save_model"},
    {"report_to", "tensorboard"},
    {"resume_from_checkpoint", "",
     "A checkpoint's folder; or, without add_version, true for the newest in output_dir."},
    {"max_new_tokens", "64"},
    {"temperature", "0"},
    {"top_p", ""},
    {"top_k", ""},
    {"repetition_penalty", ""},
    {"deepspeed", "", "", "deepspeed_config_path"},
    {"nproc", "", "Ranks on this machine. Without it: NPROC_PER_NODE, else one."},
};

constexpr KeyGroup kOtherSwiftKeys[] = {
    {Role::kUnsupported, "Remove it to use plain LoRA.", "",
     "lora_bias=none lora_bias_trainable=none init_weights=true init_lora_weights=true"},
    {Role::kUnsupported, "Freeze layers for the whole run, with freeze_parameters.", "", "lisa_activated_layers"},
    {Role::kUnsupported, "Remove it to use AdamW; for LoRA+, set lorap_lr_ratio.", "", "optimizer=default"},
    {Role::kUnsupported, "Remove it to train on the mean cross-entropy of the learned tokens.", "enable_dft_loss"},
    {Role::kUnsupported, "Add those rows to dataset, as in swift/self-cognition#500.", "",
     "self_cognition_sample train_dataset_mix_ratio"},
    {Role::kUnsupported, "Remove it to use the rows and the template as they are.",
     "disable_auto_column_mapping use_loss_scale decision_shuffle_fields",
     "tools_prompt packing_strategy=binpack decision_drop_instructions "
     "decision_subsample_options decision_state_as_text"},
    {Role::kUnsupported, "Remove it: shardfit runs no Python code.", "",
     "external_plugins custom_register_path callbacks"},
    {Role::kUnsupported, "Make the change in the model's folder first, or remove the key.", "", "init_strategy"},

    {Role::kNotDone, "The log has one loss for all rows, and the task's own metrics.",
     "eval_use_evalscope enable_channel_loss", "eval_metric metric channels"},
    {Role::kNotDone, "Checkpoints are plain folders of safetensors files.",
     "create_checkpoint_symlink safe_serialization=true use_flash_ckpt"},
    {Role::kNotDone, "shardfit shards the model itself, on CUDA or the CPU.", "use_ray"},

    {Role::kNoEffect, "Memory, kernels and communication are planned",
     "padding_free use_flash_attn use_liger use_logits_to_keep use_swift_lora enable_npu_model_patch "
     "is_binary_loss_scale vit_gradient_checkpointing",
     "attn_impl experts_impl tuner_backend lora_dtype device_map max_memory padding_side "
     "eval_batch_size max_shard_size"},
    {Role::kNoEffect, "Models and data are read by shardfit's own code",
     "check_model check_model_is_latest lazy_tokenize val_dataset_shuffle load_args load_data_args do_train",
     "dataset_num_proc preprocess_num_proc packing_num_proc download_mode "
     "check_dataset_strategy local_repo_path"},
    {Role::kNoEffect, "Logs and evaluation have one form", "",
     "acc_steps swanlab_notification_method swanlab_webhook_url "
     "swanlab_secret swanlab_sender_email swanlab_receiver_email swanlab_smtp_server swanlab_smtp_port "
     "swanlab_email_language swanlab_lark_webhook_url swanlab_lark_secret"},
    {Role::kNoEffect, "They are for generation or export", "stream logprobs enable_thinking ds3_gather_for_generation",
     "stop_words top_logprobs structured_outputs_regex response_prefix"},
    {Role::kNoEffect, "Quantised weights are decoded to the type that the job computes in", "",
     "bnb_4bit_compute_dtype bnb_4bit_comp_dtype bnb_4bit_quant_storage"},
    {Role::kNoEffect, "They are options of a feature that is off",
     "galore_optim_per_parameter galore_with_embedding galore_quantization galore_proj_quant",
     "num_labels problem_type norm_bbox shuffle_buffer_size "
     "hqq_axis "
     "lora_ga_batch_size lora_ga_iters lora_ga_max_length lora_ga_direction lora_ga_scale lora_ga_stable_gamma "
     "fourier_n_frequency fourier_scaling boft_block_size boft_block_num boft_n_butterfly_factor boft_dropout "
     "vera_rank vera_projection_prng_key vera_dropout vera_d_initial adapter_act adapter_length adalora_target_r "
     "adalora_init_r adalora_tinit adalora_tfinal adalora_deltaT adalora_beta1 adalora_beta2 adalora_orth_reg_weight "
     "llamapro_num_new_blocks llamapro_num_groups reft_layer_key reft_layers reft_rank reft_intervention_type "
     "reft_args galore_target_modules galore_update_proj_gap galore_proj_bits galore_proj_group_size "
     "galore_cos_threshold galore_gamma_proj galore_queue_size lisa_step_interval eval_dataset eval_dataset_args "
     "eval_limit eval_generation_config extra_eval_args ray_exp_name device_groups"},
};

}  // namespace

KeyTable swift_keys(bool pretraining) {
  KeyTable table = trainer_keys();
  table.is_swift = true;
  for (Section& section : table.sections) {
    for (Key& key : section.keys) {
      const Departure* departure = std::ranges::find(kDepartures, key.name, &Departure::name);
      if (departure == std::end(kDepartures)) continue;
      key.fallback = departure->fallback;
      if (!departure->meaning.empty()) key.meaning = departure->meaning;
      if (!departure->other_names.empty()) key.other_names = departure->other_names;
    }
  }
  const std::vector<Section> own = honoured_swift_keys(pretraining);
  table.sections.insert(table.sections.begin(), own.begin(), own.end());
  table.sections.push_back(publishing_keys(/*is_swift=*/true));
  table.groups.insert(table.groups.end(), std::begin(kOtherSwiftKeys), std::end(kOtherSwiftKeys));
  return table;
}

}  // namespace shardfit::config
