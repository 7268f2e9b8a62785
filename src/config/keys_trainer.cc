// The keys that both dialects have: the Hugging Face Trainer's, with its defaults, and shardfit's own.
#include "config/keys.h"

namespace shardfit::config {
namespace {

// The limits keep products such as rows x accumulation x ranks within 64 bits.
constexpr Range kBatchFactor = whole_numbers(1, 1e6);
constexpr Range kRankGroup = whole_numbers(0, 1024);
constexpr Range kInterval{.low = -1, .high = 1e12};
constexpr Range kSeed = whole_numbers(0, 4294967295);

std::vector<Section> honoured_trainer_keys() {
  return {
      {"Downloads",
       {
           flag_key("use_hf",
                    "Download from Hugging Face if true, from ModelScope if false. If not given: as USE_HF or "
                    "USE_MODELSCOPE_HUB says, else ModelScope's cache and then Hugging Face.",
                    ""),
           {"hf_hub_token", Type::kSecret, "", "A token for Hugging Face, in place of HF_TOKEN or a login."},
           {"use_auth_token", Type::kSecret, "", "The same."},
           {"ms_hub_token", Type::kSecret, "", "A token for ModelScope."},
           {"hub_token", Type::kSecret, "", "A token for either hub. No token is ever printed or saved."},
       }},
      {"Rows",
       {
           flag_key("streaming", "With max_steps, read only the rows that those steps need."),
           number_key("max_dropped_rows", "", kShare,
                      "The share of the rows that may be left out. If not given, a tenth as unreadable, and half for "
                      "any reason."),
           text_key(
               "agent_template", "",
               "The format of tools and their calls, if not the template's own, such as hermes, llama3 or qwen3_5."),
       }},
      {"Long samples",
       {
           {"rope_scaling", Type::kAnything, "",
            "linear, dynamic, yarn or llama3: scales the rotary positions by the least whole factor that the longest "
            "sample needs, if any. Or a map as in config.json, with a factor."},
       }},
      {"A template of your own",
       {
           {"template_user", Type::kProse, "",
            "A user's turn, up to where the answer starts. {x} stands for the message."},
           {"template_assistant", Type::kProse, "", "An answer, with the token that ends it. All of it is learned."},
           {"template_system", Type::kProse, "{x}", "What is put before the first turn if there is a system text."},
           {"template_prefix", Type::kProse, "", "What every sample starts with."},
           text_key("template_stop", "", "The token that ends an answer, if it is not the tokenizer's eos."),
       }},
      {"Steps",
       {
           number_key(
               "per_device_train_batch_size", "8", kBatchFactor,
               "A step has this x gradient_accumulation_steps x ranks samples. It sets the maths, not the memory.")
               .formerly("per_gpu_train_batch_size"),
           number_key("gradient_accumulation_steps", "1", kBatchFactor, "See per_device_train_batch_size."),
           number_key("num_train_epochs", "3", kNotNegative, "Passes over the data; may be fractional."),
           number_key("max_steps", "-1", whole_numbers(-1), "If positive, the number of steps, in place of epochs."),
           flag_key("dataloader_drop_last", "Leave out the samples that do not fill an epoch's last batch."),
           choice_key("train_sampling_strategy", "random", "The order of the samples in an epoch",
                      "random sequential group_by_length", "*"),
           flag_key("group_by_length",
                    "A step takes samples of similar length. It saves no time here: nothing is padded.")
               .formerly("sortish_sampler"),
           flag_key("split_batches", "per_device_train_batch_size counts the samples of all ranks together."),
           number_key("seed", "42", kSeed, "Seeds all that is random."),
           number_key("data_seed", "", kSeed, "Seeds the order of samples, in place of seed."),
           number_key(
               "sequence_parallel_size", "1", kRankGroup,
               "Ranks that share their batch, and so count as one in a step's size. Each works on samples of its own."),
           number_key("deepspeed_autotp_size", "1", kRankGroup, "The same, for tensor parallelism.")
               .formerly("tp_size"),
           {"accelerator_config", Type::kAnything, "",
            "Its split_batches and gradient_accumulation_kwargs.num_steps are read. The rest has no effect."},
       }},
      {"Optimizer",
       {
           choice_key("optim", "adamw_torch", "AdamW, under any of its names. With 8bit its state has 8 bits",
                      "adamw_torch adamw_torch_fused adamw_apex_fused adamw_torch_npu_fused paged_adamw_32bit "
                      "adamw_8bit adamw_bnb_8bit "
                      "paged_adamw_8bit",
                      "*"),
           number_key("learning_rate", "5e-5", kNotNegative, "The peak rate."),
           number_key("adam_beta1", "0.9", kBelowOne, "The decay of the first moment."),
           number_key("adam_beta2", "0.999", kBelowOne, "The decay of the second moment."),
           number_key("adam_epsilon", "1e-8", kPositive, "Added to the root of the second moment."),
           number_key("weight_decay", "0", kNotNegative, "Decoupled decay of all weights but norms and biases."),
           number_key("max_grad_norm", "1", kNotNegative, "The limit on the global gradient norm; 0 for none."),
           choice_key("lr_scheduler_type", "linear", "The schedule",
                      "constant constant_with_warmup linear cosine cosine_with_restarts cosine_with_min_lr "
                      "cosine_warmup_with_min_lr polynomial inverse_sqrt warmup_stable_decay reduce_lr_on_plateau",
                      "greedy"),
           {"lr_scheduler_kwargs", Type::kAnything, "", "The schedule's parameters, as a map or as JSON."},
           number_key("warmup_ratio", "0", kShare, "The share of all steps that warm up, rounded up."),
           number_key("warmup_steps", "0", kStepsOrShare, "If positive, wins over warmup_ratio. Below 1, a share."),
       }},
      {"Output and evaluation",
       {
           text_key("output_dir", "", "Where the model and the logs go. Required to train."),
           flag_key("overwrite_output_dir",
                    "Train even if output_dir holds an earlier run, which is removed once this one has saved. Files "
                    "that shardfit did not write move to set-aside/."),
           choice_key("logging_strategy", "steps", "When to log", "no steps epoch"),
           number_key("logging_steps", "500", kInterval,
                      "Steps between log lines. Below 1, a share of all steps; -1 for the last step only."),
           flag_key("logging_first_step", "Also log the first step."),
           choice_key("eval_strategy", "no", "When to evaluate", "no steps epoch").formerly("evaluation_strategy"),
           number_key("eval_steps", "", kInterval,
                      "Steps between evaluations, if not logging_steps. Below 1, a share."),
           flag_key("do_eval", "Evaluate after the last step, or alone. Any eval_strategy but no implies the first."),
           flag_key("eval_on_start", "Also evaluate before the first step."),
           number_key("eval_delay", "0", kStepsOrShare, "The steps, or the epochs, before eval_strategy applies."),
           choice_key("save_strategy", "steps", "When to save a checkpoint", "no steps epoch best"),
           number_key("save_steps", "500", kInterval, "Steps between checkpoints; 0 for none. Below 1, a share."),
           number_key("save_total_limit", "0", whole_numbers(-1), "If positive, keep only this many checkpoints."),
           flag_key("save_only_model", "Leave the optimizer's state out of checkpoints."),
           {"report_to", Type::kWords, "none", "Any of tensorboard, wandb, swanlab and mlflow. all means tensorboard."},
           text_key("logging_dir", "", "Where event files go, if not in runs/ in the run's folder."),
           text_key("run_name", "", "The run's name in reports."),
           text_key("trace", "", "A file for a timeline of the streams' work, in Chrome's trace format."),
       }},
      {"Resuming and stopping",
       {
           {"resume_from_checkpoint", Type::kFlagOrWord, "",
            "A checkpoint's folder, or true for the newest in output_dir. If not given, a run resumes that one "
            "if it is the same job's, unless overwrite_output_dir is on."},
           flag_key("ignore_data_skip", "A resumed run starts its epoch again."),
           number_key("max_restarts", "0", whole_numbers(0, 1e6),
                      "How often the ranks are started again after a failure, from the newest checkpoint."),
           flag_key("load_best_model_at_end", "The result is the checkpoint with the best evaluation."),
           text_key("metric_for_best_model", "loss", "What is best: the loss, or a metric of an embedding model."),
           flag_key("greater_is_better", "Of that metric. If not given, true for all but the loss.", ""),
       }},
      {"Prediction",
       {
           flag_key("do_predict", "Answer the evaluation rows at the end, into generated_predictions.jsonl."),
           flag_key("predict_with_generate", "The same."),
           number_key("max_new_tokens", "1024", whole_numbers(1, 1e7), "The tokens of the longest answer."),
           flag_key("do_sample", "If false, always take the likeliest token.", "true"),
           number_key("temperature", "0.95", kNotNegative, "Divides the logits; 0 takes the likeliest token."),
           number_key("top_p", "0.7", kShare, "Draw from the likeliest tokens that together have this probability."),
           number_key("top_k", "50", whole_numbers(-1), "If positive, draw from this many tokens at most."),
           number_key("repetition_penalty", "1", kPositive, "Above 1, tokens that have occurred become less likely."),
           number_key("num_beams", "1", whole_numbers(1), "More than 1 is refused: there is no beam search."),
           flag_key("skip_special_tokens", "Leave special tokens out of the answers.", "true"),
       }},
      {"Hardware and memory",
       {
           flag_key("bf16", "Compute in bfloat16, with fp32 master weights. Otherwise all is fp32."),
           flag_key("fp16", "Compute in float16, with fp32 master weights and a scale on the loss."),
           {"deepspeed", Type::kAnything, "",
            "A DeepSpeed JSON file, the JSON itself, or a preset such as zero3. Without it the planner picks the "
            "stage."},
           choice_key("grad_accum_dtype", "", "The type in which gradients are kept, if the planner is not to choose",
                      "fp32 bf16 fp16"),
           number_key("zero_hpz_partition_size", "1", whole_numbers(0, 1e6),
                      "Above 1, shard over groups of this many ranks, and replicate across the groups."),
           number_key("nproc", "", whole_numbers(1, 1024),
                      "Ranks on this machine. Without it: NPROC_PER_NODE, else one for each GPU, or one on a CPU."),
           choice_key("device", "", "Where to compute, if not on the GPUs that are found", "cpu cuda"),
           flag_key("use_cpu", "The same as device: cpu."),
           flag_key("no_cuda", "The same as device: cpu."),
           {"device_memory", Type::kSizes, "", "Each rank's limit: one size such as 24GiB, or one for each rank."},
           {"host_memory", Type::kSize, "", "The limit on one machine's host memory."},
           text_key("offload_dir", "", "A folder for state that fits nowhere else. Wins over DeepSpeed's nvme_path."),
           choice_key("placement", "auto", "Whether the planner places the state, or the DeepSpeed file does",
                      "auto exact"),
           number_key("ddp_timeout", "1800", whole_numbers(1), "Seconds that a rank waits for the others."),
           number_key("silence_timeout", "60", whole_numbers(2, 1e6),
                      "Seconds without a sign of life after which a rank is taken for dead."),
           text_key("gpus", "", "For plan only: one machine's cards, such as 8xH200, 4x24GiB or 15GiB,12GiB."),
           number_key("nodes", "1", whole_numbers(1, 65536), "For plan only: how many such machines there are."),
       }},
  };
}

// A feature's options have no effect; its switch is under one of the other two roles.
constexpr KeyGroup kOtherTrainerKeys[] = {
    {Role::kUnsupported, "Remove it to use AdamW; state that does not fit is offloaded.", "adafactor use_galore",
     "optim_args"},
    {Role::kUnsupported, "Remove it to use plain LoRA.", "use_dora"},
    {Role::kUnsupported, "Remove it to train on the mean cross-entropy of the learned tokens.",
     "average_tokens_across_devices=true", "label_smoothing_factor=0 neftune_noise_alpha past_index=-1"},
    {Role::kUnsupported, "Use per_device_train_batch_size, which counts the samples of each rank.", "",
     "parallelism_config mp_parameters"},

    {Role::kNotDone, "Evaluation is in the precision of training.", "bf16_full_eval fp16_full_eval"},
    {Role::kNotDone, "The model is written to output_dir, once, as safetensors.",
     "save_on_each_node save_safetensors=true"},
    {Role::kNoEffect, "push_to_hub uploads the result alone, at the end, to hub_model_id", "hub_always_push",
     "hub_strategy push_to_hub_model_id push_to_hub_organization push_to_hub_token"},
    {Role::kNotDone, "A run repeats bit for bit on CPUs anyway, and up to rounding on GPUs.", "full_determinism"},
    {Role::kNotDone, "shardfit shards the model itself, on CUDA or the CPU.", "use_mps_device",
     "fsdp sharded_ddp tpu_num_cores"},

    {Role::kNoEffect, "Memory, kernels and communication are planned",
     "use_liger_kernel auto_find_batch_size tf32 torch_compile jit_mode_eval use_ipex "
     "ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph dispatch_batches",
     "per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps gradient_checkpointing_kwargs "
     "activation_checkpointing_kwargs liger_kernel_config torch_empty_cache_steps torch_compile_backend "
     "torch_compile_mode torchdynamo "
     "half_precision_backend fp16_backend fp16_opt_level ddp_backend xpu_backend ddp_bucket_cap_mb local_rank"},
    {Role::kNoEffect, "Models and data are read by shardfit's own code",
     "trust_remote_code load_from_cache_file dataloader_pin_memory dataloader_persistent_workers remove_unused_columns "
     "dataloader_in_order",
     "dataloader_num_workers dataloader_prefetch_factor dataloader_multiprocessing_context label_names"},
    {Role::kNoEffect, "Logs and evaluation have one form",
     "logging_nan_inf_filter log_on_each_node disable_tqdm skip_memory_metrics include_tokens_per_second "
     "include_num_input_tokens_seen=no prediction_loss_only include_inputs_for_metrics eval_do_concat_batches "
     "batch_eval_metrics eval_use_gather_object use_legacy_prediction_loop tpu_metrics_debug",
     "log_level log_level_replica debug include_for_metrics project trackio_space_id trackio_bucket_id "
     "trackio_static_space_id"},
    {Role::kNoEffect, "They are for generation or export", "use_cache",
     "generation_max_length generation_num_beams=1 generation_config"},
    {Role::kNoEffect, "They are options of a feature that is off",
     "restore_callback_states_from_checkpoint enable_jit_checkpoint",
     "galore_rank galore_scale galore_proj_type optim_target_modules length_column_name "
     "fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap ray_scope"},
};

}  // namespace

KeyTable trainer_keys() {
  return {.sections = honoured_trainer_keys(), .groups = {std::begin(kOtherTrainerKeys), std::end(kOtherTrainerKeys)}};
}

}  // namespace shardfit::config
