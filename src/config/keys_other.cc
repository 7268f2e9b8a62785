// The keys of LLaMA-Factory and the Hugging Face Trainer that shardfit does not act on.
#include "config/keys.h"

namespace shardfit::config {
namespace {

// None of these can change what is learned. A feature's options are here, and its switch is in kUnsupported.
constexpr KeyGroup kNoEffect[] = {
    {"Memory, kernels and communication are planned",
     "flash_attn=auto enable_liger_kernel use_liger_kernel use_unsloth use_unsloth_gc use_reentrant_gc use_v1_kernels "
     "low_cpu_mem_usage auto_find_batch_size tf32 torch_compile jit_mode_eval use_ipex full_determinism "
     "upcast_layernorm upcast_lmhead_output ddp_find_unused_parameters ddp_broadcast_buffers",
     "per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps gradient_checkpointing_kwargs "
     "liger_kernel_config torch_empty_cache_steps torch_compile_backend torch_compile_mode torchdynamo offload_folder "
     "half_precision_backend fp16_backend fp16_opt_level ddp_backend ddp_bucket_cap_mb local_rank"},
    {"Models and data are read by shardfit's own code",
     "trust_remote_code use_fast_tokenizer overwrite_cache load_from_cache_file data_shared_file_system "
     "dataloader_pin_memory dataloader_persistent_workers remove_unused_columns",
     "preprocessing_num_workers preprocessing_batch_size dataloader_num_workers dataloader_prefetch_factor "
     "label_names"},
    {"Logs and evaluation have one form",
     "logging_nan_inf_filter log_on_each_node disable_tqdm skip_memory_metrics print_param_status "
     "include_tokens_per_second include_effective_tokens_per_second include_num_input_tokens_seen=no "
     "prediction_loss_only include_inputs_for_metrics eval_do_concat_batches batch_eval_metrics "
     "eval_use_gather_object use_legacy_prediction_loop eval_on_each_dataset tpu_metrics_debug use_swanlab "
     "enable_torch_profiler profiler_record_shapes profiler_profile_memory profiler_with_stack",
     "run_name logging_dir log_level log_level_replica debug include_for_metrics project trackio_space_id "
     "swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key swanlab_logdir "
     "swanlab_lark_webhook_url swanlab_lark_secret profiler_output_dir profiler_wait_steps profiler_warmup_steps "
     "profiler_active_steps profiler_repeat profile_modules"},
    {"They are for generation or export",
     "do_sample skip_special_tokens use_cache use_kv_cache vllm_enforce_eager export_legacy_format",
     "max_length max_new_tokens temperature top_p top_k num_beams repetition_penalty length_penalty eval_num_beams "
     "generation_max_length generation_num_beams generation_config infer_backend infer_dtype vllm_maxlen "
     "vllm_gpu_util vllm_max_lora_rank vllm_config sglang_maxlen sglang_mem_fraction sglang_tp_size sglang_config "
     "sglang_lora_backend export_dir export_size export_device export_quantization_bit export_quantization_dataset "
     "export_quantization_nsamples export_quantization_maxlen export_hub_model_id"},
    {"They are options of a feature that is off",
     "create_new_adapter pissa_convert double_quantization galore_layerwise apollo_layerwise apollo_scale_front "
     "ppo_score_norm ppo_whiten_rewards freeze_vision_tower freeze_multi_modal_projector image_do_pan_and_scan "
     "crop_to_patches use_audio_in_video kt_use_lora_experts fp8_enable_fsdp_float8_all_gather greater_is_better "
     "ignore_data_skip restore_callback_states_from_checkpoint hub_private_repo hub_always_push",
     "lora_rank lora_alpha lora_dropout lora_target additional_target adapter_folder loraplus_lr_embedding pissa_iter "
     "oft_rank oft_block_size oft_target module_dropout freeze_trainable_layers freeze_trainable_modules "
     "freeze_extra_modules num_layer_trainable name_module_trainable quantization_method quantization_type "
     "quantization_device_map galore_target galore_rank galore_update_interval galore_scale galore_proj_type "
     "apollo_target apollo_rank apollo_update_interval apollo_scale apollo_proj apollo_proj_type apollo_scale_type "
     "badam_mode badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio badam_mask_mode "
     "badam_verbose optim_target_modules pref_beta pref_ftx pref_bco_weight pref_loss dpo_label_smoothing "
     "kto_chosen_weight kto_rejected_weight simpo_gamma ld_alpha ppo_buffer_size ppo_epochs ppo_target ref_model "
     "ref_model_adapters ref_model_quantization_bit reward_model reward_model_adapters reward_model_quantization_bit "
     "reward_model_type asft_alpha eaft_alpha media_dir image_max_pixels image_min_pixels video_max_pixels "
     "video_min_pixels video_fps video_maxlen audio_sampling_rate init_special_tokens buffer_size interleave_probs "
     "length_column_name metric_for_best_model kt_weight_path kt_expert_checkpoint_path kt_lora_expert_num "
     "kt_lora_expert_intermediate_size hyper_parallel_args fp8_backend fsdp_config fsdp_min_num_params "
     "fsdp_transformer_layer_cls_to_wrap ray_scope ray_num_workers ray_init_kwargs master_addr master_port "
     "hub_model_id hub_strategy hub_token hub_revision push_to_hub_model_id push_to_hub_organization "
     "push_to_hub_token ms_hub_token om_hub_token"},
};

constexpr KeyGroup kUnsupported[] = {
    {"Remove it: `finetuning_type: full` trains every weight, and offloads what does not fit.",
     "use_rslora use_dora pissa_init use_llama_pro freeze_language_model", "loraplus_lr_ratio quantization_bit"},
    {"Merge the adapter into its model, and give the result as model_name_or_path.", "", "adapter_name_or_path"},
    {"To start from a checkpoint's weights, give its folder as model_name_or_path.", "", "resume_from_checkpoint"},
    {"Remove it to use AdamW; state that does not fit is offloaded.",
     "adafactor use_galore use_apollo use_badam use_adam_mini use_muon", "optim_args"},
    {"Use `bf16: true`.", "pure_bf16 bf16_full_eval fp16_full_eval fp8"},
    {"Remove it: rows are computed without padding anyway.", "packing neat_packing group_by_length sortish_sampler"},
    {"Remove it to train on the mean cross-entropy of all the answers' tokens.",
     "train_on_prompt mask_history use_dft_loss use_asft_loss use_eaft_loss ignore_pad_token_for_loss=true "
     "average_tokens_across_devices=true",
     "label_smoothing_factor=0 neftune_noise_alpha moe_aux_loss_coef"},
    {"Remove it: the data sets are read whole, joined and shuffled.", "streaming disable_shuffling",
     "mix_strategy=concat tokenized_path"},
    {"Remove it to use the template as it is.", "enable_thinking=true preserve_thinking", "tool_format"},
    {"Make the change in the model's folder first, or remove the key.",
     "resize_vocab split_special_tokens train_from_scratch shift_attn visual_inputs",
     "add_tokens add_special_tokens new_special_tokens new_special_tokens_config rope_scaling mixture_of_depths"},
    {"Hold rows out with val_size.", "", "eval_dataset"},
    {"Remove it: evaluation gives the loss, at the times that eval_strategy sets.",
     "do_predict predict_with_generate compute_accuracy eval_on_start load_best_model_at_end",
     "eval_delay=0 early_stopping_steps past_index=-1"},
    {"Remove it: the model is written to output_dir, as safetensors.",
     "push_to_hub save_on_each_node save_safetensors=true"},
    {"Put the token in the environment variable HF_TOKEN.", "", "hf_hub_token"},
    {"Use per_device_train_batch_size.", "", "per_gpu_train_batch_size"},
    {"Remove it: shardfit shards the model itself, on CUDA or the CPU.",
     "use_mca use_hyper_parallel use_kt use_mps_device",
     "fsdp accelerator_config parallelism_config mp_parameters tpu_num_cores"},
};

}  // namespace

std::span<const KeyGroup> no_effect_keys() { return kNoEffect; }
std::span<const KeyGroup> unsupported_keys() { return kUnsupported; }

}  // namespace shardfit::config
