// The keys of LLaMA-Factory, of its older versions, and of forks that people's files come from.
#include "config/image_keys.h"
#include "config/keys.h"
#include "config/preference_keys.h"
#include "config/publishing.h"
#include "config/quantization.h"

namespace shardfit::config {
namespace {

std::vector<Section> honoured_llamafactory_keys() {
  return {
      {"Model and method",
       {
           text_key("model_name_or_path", "", "A model folder, or a Hugging Face id. Required."),
           text_key("model_revision", "main", "The branch, tag or commit of a Hugging Face id."),
           text_key("cache_dir", "", "Where downloads go, in place of the standard Hugging Face cache."),
           choice_key("stage", "sft", "Whether answers are learned, plain text, or preferences. ppo is refused",
                      "sft pt dpo orpo kto rm ppo"),
           flag_key("do_train", "Must be true to train. Without it a job can only evaluate and predict."),
           choice_key("finetuning_type", "lora", "What is trained", "lora freeze full", "oft"),
           flag_key("pure_bf16", "The same as bf16: the master weights stay fp32."),
           flag_key("disable_gradient_checkpointing",
                    "With placement: exact, keep all activations. Otherwise the planner keeps as many as fit."),
           flag_key("gradient_checkpointing", "If true, wins over disable_gradient_checkpointing.")
               .formerly("activation_checkpointing"),
           number_key(
               "moe_aux_loss_coef", "", kNotNegative,
               "The weight of the router's auxiliary loss. Without it, config.json's output_router_logits decides."),
           flag_key("compute_accuracy", "Log accuracy, the mean over samples of their share of right tokens."),
           flag_key("plot_loss", "Draw the losses, as training_loss.png and training_eval_loss.png."),
           number_key("early_stopping_steps", "0", whole_numbers(0, 1e6),
                      "If positive, stop after this many evaluations in a row without a better metric."),
       }},
      {"LoRA and freezing",
       {
           number_key("lora_rank", "8", kLoraRank, "The rank of each adapter."),
           number_key("lora_alpha", "", kNotNegative,
                      "An adapter is scaled by this / lora_rank. Twice the rank if not given."),
           number_key("lora_dropout", "0", kBelowOne, "Dropout on an adapter's input."),
           {"lora_target", Type::kList, "all",
            "The modules that get an adapter. all is every linear layer but the head."},
           {"additional_target", Type::kList, "", "Modules that are trained whole, beside the adapters."},
           flag_key("use_rslora", "Scale by lora_alpha / the root of lora_rank."),
           number_key("loraplus_lr_ratio", "1", kPositive, "LoRA+: multiplies the learning rate of each B matrix."),
           Key{"adapter_name_or_path", Type::kList, "", "The folders of adapters to start from."}.formerly(
               "checkpoint_dir"),
           text_key("adapter_folder", "", "The subfolder of each that holds the adapter."),
           flag_key("create_new_adapter", "Train a new adapter on top of those, not the last of them."),
           flag_key("resume_lora_training", "The opposite of create_new_adapter.", "true"),
           number_key("freeze_trainable_layers", "2", whole_numbers(-1e6, 1e6),
                      "With freeze, the last n layers are trained; if negative, the first.")
               .formerly("num_layer_trainable"),
           Key{"freeze_trainable_modules", Type::kList, "all", "The parts of those layers, such as mlp."}.formerly(
               "name_module_trainable"),
           {"freeze_extra_modules", Type::kList, "", "Modules outside the layers that are trained too."},
       }},
      quantization_keys(/*is_swift=*/false),
      image_keys(/*is_swift=*/false),
      {"Data",
       {
           {"dataset", Type::kList, "",
            "Names from dataset_info.json, paths, or ids on a hub, with commas between them."},
           {"eval_dataset", Type::kList, "", "The same, to evaluate on."},
           text_key("dataset_dir", "data", "The folder that holds dataset_info.json."),
           number_key("max_samples", "", whole_numbers(1), "Use only this many rows, the first, of each data set."),
           number_key("val_size", "0", kStepsOrShare,
                      "Rows held out for evaluation: below 1 a share, otherwise a count."),
           choice_key("mix_strategy", "concat", "How data sets are joined",
                      "concat interleave_under interleave_over interleave_once"),
           text_key("tokenized_path", "", "A folder for the data's tokens, or without dataset, of tokens to train on.")
               .formerly("cache_path"),
           choice_key("tool_format", "", "The format of tools, in place of agent_template", "qwen llama3", "*"),
           {"interleave_probs", Type::kList, "", "The chance of drawing from each data set."},
           flag_key("disable_shuffling", "Take the rows in file order."),
           number_key("global_batch_size", "", whole_numbers(1, 1e6),
                      "The samples of a step. Sets gradient_accumulation_steps, if that is not given."),
           text_key("template", "", "The chat template, if not the model's own.").formerly("prompt_template"),
           {"default_system", Type::kProse, "", "The system text of rows that have none, in place of the template's."},
           flag_key("enable_thinking", "If false, a reasoning template drops the thoughts from answers.", "true"),
           flag_key("preserve_thinking", "Earlier answers keep their thoughts, even where only the last is learned."),
           flag_key("train_on_prompt", "Learn the prompts too."),
           flag_key("mask_history", "Learn only the last answer."),
           number_key("cutoff_len", "2048", whole_numbers(1, 1e7), "Longer samples are cut to this many tokens."),
           flag_key("packing",
                    "Join samples into sequences of cutoff_len, which a batch then counts. On by default for pt.")
               .formerly("sft_packing"),
           flag_key("neat_packing", "The same as packing: packed conversations never see each other."),
           {"add_tokens", Type::kList, "", "Tokens to add to the vocabulary."},
           Key{"add_special_tokens", Type::kList, "", "Special tokens to add."}.formerly("new_special_tokens"),
           flag_key(
               "resize_vocab",
               "With LoRA and no additional_target, train the embedding and the head whole. Added tokens imply it."),
           flag_key("overwrite_cache", "Tokenise again, even if the cache has these rows."),
       }},
  };
}

constexpr KeyGroup kOtherLlamaFactoryKeys[] = {
    {Role::kUnsupported, "Remove it to use plain LoRA, freezing or full tuning.", "pissa_init use_llama_pro"},
    {Role::kUnsupported, "Remove it to show the model each image once, whole.", "image_do_pan_and_scan"},
    {Role::kUnsupported, "Remove it to use AdamW; state that does not fit is offloaded.",
     "use_apollo use_badam use_adam_mini use_muon"},
    {Role::kUnsupported, "Use `bf16: true`.", "fp8"},
    {Role::kUnsupported, "Remove it to train on the mean cross-entropy of the learned tokens.",
     "use_dft_loss use_asft_loss use_eaft_loss ignore_pad_token_for_loss=true", "neft_alpha"},
    {Role::kUnsupported, "Write the data set as NAME@SPLIT.", "", "split=train"},
    {Role::kUnsupported, "Use cutoff_len.", "", "max_source_length max_target_length reserved_label_len=1"},
    {Role::kUnsupported, "Make the change in the model's folder first, or remove the key.",
     "split_special_tokens train_from_scratch shift_attn", "new_special_tokens_config mixture_of_depths"},

    {Role::kNotDone, "Evaluation gives one loss, over all its rows.", "eval_on_each_dataset"},
    {Role::kNotDone, "shardfit shards the model itself, on CUDA or the CPU.",
     "use_mca use_megatron_bridge use_hyper_parallel use_kt"},

    {Role::kNoEffect, "Memory, kernels and communication are planned",
     "flash_attn=auto enable_liger_kernel use_unsloth use_unsloth_gc use_reentrant_gc use_v1_kernels low_cpu_mem_usage "
     "upcast_layernorm upcast_lmhead_output",
     "offload_folder sequence_parallel_mode megatron_bridge_args hyper_parallel_cp_size kt_cpu_activation "
     "kt_non_expert_weight_path kt_config"},
    {Role::kNoEffect, "Models and data are read by shardfit's own code",
     "use_fast_tokenizer data_shared_file_system visual_inputs", "preprocessing_num_workers preprocessing_batch_size"},
    {Role::kNoEffect, "The format of rows comes from dataset_info.json, or is detected", "",
     "formatting messages role_tag content_tag user_tag assistant_tag system_tag"},
    {Role::kNoEffect, "Logs and evaluation have one form",
     "print_param_status include_effective_tokens_per_second enable_torch_profiler profiler_record_shapes "
     "profiler_profile_memory profiler_with_stack",
     "swanlab_lark_webhook_url swanlab_lark_secret profiler_output_dir "
     "profiler_wait_steps profiler_warmup_steps profiler_active_steps profiler_repeat profile_modules"},
    {Role::kNoEffect, "They are for generation or export", "use_kv_cache vllm_enforce_eager export_legacy_format",
     "max_length length_penalty eval_num_beams=1 infer_backend infer_dtype vllm_maxlen vllm_gpu_util "
     "vllm_max_lora_rank "
     "vllm_config sglang_maxlen sglang_mem_fraction sglang_tp_size sglang_config sglang_lora_backend export_dir "
     "export_size export_device export_quantization_bit export_quantization_dataset export_quantization_nsamples "
     "export_quantization_maxlen export_hub_model_id"},
    {Role::kNoEffect, "They are options of a feature that is off",
     "pissa_convert galore_layerwise apollo_layerwise apollo_scale_front ppo_score_norm "
     "ppo_whiten_rewards crop_to_patches "
     "use_audio_in_video kt_use_lora_experts fp8_enable_fsdp_float8_all_gather",
     "loraplus_lr_embedding pissa_iter oft_rank oft_block_size oft_target module_dropout "
     "quantization_device_map galore_target galore_update_interval apollo_target apollo_rank "
     "apollo_update_interval apollo_scale apollo_proj apollo_proj_type apollo_scale_type badam_mode badam_start_block "
     "badam_switch_mode badam_switch_interval badam_update_ratio badam_mask_mode badam_verbose "
     "pref_bco_weight "
     "ld_alpha ppo_buffer_size ppo_epochs ppo_target ppo_logger "
     "ref_model_quantization_bit reward_model reward_model_adapters reward_model_quantization_bit "
     "reward_model_type asft_alpha eaft_alpha "
     "video_resolution video_max_pixels video_min_pixels video_fps video_maxlen audio_sampling_rate "
     "init_special_tokens buffer_size kt_weight_path kt_expert_checkpoint_path kt_lora_expert_num "
     "kt_lora_expert_intermediate_size hyper_parallel_args fp8_backend ray_run_name ray_storage_path ray_num_workers "
     "ray_init_kwargs resources_per_worker placement_strategy master_addr master_port om_hub_token"},
};

}  // namespace

KeyTable llamafactory_keys() {
  KeyTable table = trainer_keys();
  std::vector<Section> own = honoured_llamafactory_keys();
  own.push_back(llamafactory_preference_keys());
  table.sections.insert(table.sections.begin(), own.begin(), own.end());
  table.sections.push_back(publishing_keys(/*is_swift=*/false));
  table.groups.insert(table.groups.end(), std::begin(kOtherLlamaFactoryKeys), std::end(kOtherLlamaFactoryKeys));
  return table;
}

}  // namespace shardfit::config
