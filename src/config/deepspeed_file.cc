#include "config/deepspeed_file.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

namespace shardfit::config {
namespace {

// The keys of one block, space-separated. A key that is a block itself has a row of its own.
struct Block {
  std::string_view prefix;
  std::string_view honoured;
  std::string_view no_effect{};
};

// Older files have the keys of the loss scale under bf16 too, where they mean nothing.
constexpr std::string_view kPrecisionTuning =
    "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale auto_cast "
    "immediate_grad_update check_grad_overflow check_overflow";

constexpr Block kBlocks[] = {
    {"",
     "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping fp16 bf16 bfloat16 "
     "optimizer scheduler zero_optimization data_types tensor_parallel sequence_parallel_size gradient_allreduce_op",
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer communication_data_type prescale_gradients "
     "seq_parallel_communication_data_type fp32_allreduce gradient_predivide_factor sparse_gradients disable_allgather "
     "allgather_size steps_per_print wall_clock_breakdown memory_breakdown dump_state tensorboard csv_monitor wandb "
     "comet flops_profiler comms_logger timers activation_checkpointing aio checkpoint nebula compile graph_harvesting "
     "dataloader_drop_last use_data_before_expert_parallelism managed_gradient_accumulation disable_python_gc "
     "deterministic_mode log_level vocabulary_size datastates_ckpt"},
    {"fp16.",
     "enabled loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
     "auto_cast"},
    {"bf16.", "enabled", kPrecisionTuning},
    {"bfloat16.", "enabled", kPrecisionTuning},
    {"data_types.", "grad_accum_dtype", "param_dtype keep_in_fp32_modules"},
    {"tensor_parallel.", "autotp_size",
     "tp_overlap_comm tp tp_size tp_grain_size tensor_parallel dtype injection_policy_tuple partition_config "
     "preset_model keep_module_on_host kernel_inject replace_with_kernel_inject vocab_parallel_lm_head "
     "vocab_parallel_ce_backend vocab_parallel_embedding"},
    {"optimizer.", "type params", "legacy_fusion"},
    {"optimizer.params.", "lr betas eps weight_decay adam_w_mode torch_adam bias_correction",
     "fused foreach capturable set_grad_none fp32_optimizer_states"},
    {"scheduler.", "type params"},
    {"zero_optimization.",
     "stage offload_optimizer offload_param cpu_offload cpu_offload_param zero_hpz_partition_size mics_shard_size",
     "overlap_comm contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce reduce_bucket_size "
     "allgather_bucket_size allgather_partitions round_robin_gradients ignore_unused_parameters sub_group_size "
     "stage3_prefetch_bucket_size prefetch_bucket_size stage3_param_persistence_threshold param_persistence_threshold "
     "stage3_model_persistence_threshold model_persistence_threshold stage3_max_live_parameters max_live_parameters "
     "stage3_max_reuse_distance max_reuse_distance stage3_gather_16bit_weights_on_model_save "
     "gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save stage3_module_granularity_threshold "
     "module_granularity_threshold stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params leaf_module "
     "memory_efficient_linear load_from_fp32_weights elastic_checkpoint legacy_stage1 cpu_offload_use_pin_memory "
     "mics_hierarchical_params_gather pipeline_loading_checkpoint "
     "override_module_apply log_trace_cache_warnings enable_sanity_checks stage3_allgather_sequential "
     "allgather_sequential compute_grad_norm parameter_alignment retain_gpu_grad_partition_until_step "
     "save_muon_momentum_buffer_in_memory reflow"},
    {"zero_optimization.offload_optimizer.", "device ratio nvme_path",
     "pin_memory buffer_count pipeline pipeline_read pipeline_write fast_init super_offload cpuadam_cores_perc"},
    {"zero_optimization.offload_param.", "device nvme_path", "pin_memory buffer_count buffer_size max_in_cpu"},
};

// What shows that a feature is on.
enum class On { kWhenSet, kWhenEnabled, kWithStages };

// Features that change the maths.
struct Feature {
  std::string_view paths;
  On on;
  std::string_view remedy;
};

constexpr Feature kFeatures[] = {
    {"amp torch_autocast", On::kWhenEnabled, "Remove it, and use bf16."},
    {"fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states "
     "data_types.buffer_dtype",
     On::kWhenSet, "Remove it: the state is kept in fp32, and offloaded if it does not fit."},
    {"zero_optimization.zero_quantized_weights zero_optimization.zero_quantized_nontrainable_weights "
     "zero_optimization.zero_quantized_gradients zero_optimization.zeropp_loco_param",
     On::kWhenSet, "Remove it to send weights and gradients unquantised."},
    {"zero_optimization.zenflow optimizer.params.amsgrad optimizer.params.maximize", On::kWhenSet,
     "Remove it to use plain AdamW."},
    {"optimizer.params.max_grad_norm", On::kWhenSet, "Use gradient_clipping, at the top level."},
    {"pipeline", On::kWithStages, "Remove it, and use stage 3 to shard the weights."},
    {"weight_quantization", On::kWhenSet, "Remove it: weights that do not fit are offloaded, not quantised."},
    {"sparse_attention", On::kWhenSet, "Remove it to use the model's own attention."},
    {"elasticity compression_training data_efficiency curriculum_learning progressive_layer_drop hybrid_engine "
     "autotuning eigenvalue quantize_training quantization expert_parallel",
     On::kWhenEnabled, "Remove it to train without."},
};

const Block* find_block(std::string_view prefix) {
  const Block* found = std::ranges::find(kBlocks, prefix, &Block::prefix);
  return found == std::end(kBlocks) ? nullptr : found;
}

bool is_on(const Value& value, On on) {
  if (value.is_empty() || value.is_auto() || value.flag() == false) return false;
  if (on == On::kWhenSet || !value.is_map()) return true;
  if (on == On::kWithStages) return value.find("stages") != nullptr && value.find("stages")->number() > 1;
  if (const Value* enabled = value.find("enabled")) return is_on(*enabled, On::kWhenSet);
  return std::ranges::any_of(value.items,
                             [](const Value& item) { return item.is_map() && is_on(item, On::kWhenEnabled); });
}

bool has_no_effect_anywhere(const std::string& name) {
  return std::ranges::any_of(kBlocks, [&](const Block& block) { return is_one_of(name, block.no_effect); });
}

// Empty if the name is like none that DeepSpeed knows.
std::string hint_in_block(const std::string& name, const Block& block) {
  for (const Block& other : kBlocks) {
    if (!is_one_of(name, other.honoured) && !is_one_of(name, other.no_effect)) continue;
    if (other.prefix.empty()) return " It belongs at the top level.";
    return fmt::format(" It belongs in {}.", other.prefix.substr(0, other.prefix.size() - 1));
  }
  if (block.prefix.empty()) {
    // Only a slip for a key that matters is held against the file. Any short word is close to fp16 or bf16.
    return name.size() > 4 ? did_you_mean(name, split_list(block.honoured, ' ')) : "";
  }
  return did_you_mean(name, split_list(fmt::format("{} {}", block.honoured, block.no_effect), ' '));
}

// DeepSpeed passes over unknown keys at the top level, so working files have them. A slip is an error all the same.
void report_unknown(const Value& value, const std::string& name, const Block& block, Problems& problems) {
  const std::string hint = hint_in_block(name, block);
  if (hint.empty() && block.prefix.empty()) {
    problems.warn(value, "DeepSpeed has no such key, and ignores it. So does shardfit.");
  } else {
    problems.add(value, "DeepSpeed has no such key here." +
                            (hint.empty() ? " Remove it, or start its name with _ to keep it as a comment." : hint));
  }
}

}  // namespace

DeepSpeedFile::DeepSpeedFile(const Value& root, Problems& problems) { read_block(root, "", problems); }

const Value* DeepSpeedFile::find(std::string_view path) const {
  const auto found = values_.find(path);
  return found == values_.end() ? nullptr : &found->second;
}

const Value* DeepSpeedFile::literal(std::string_view path) const {
  const Value* value = find(path);
  return value == nullptr || value->is_auto() ? nullptr : value;
}

void DeepSpeedFile::add_without_effect(std::string_view name) {
  if (std::ranges::find(without_effect_, name) == without_effect_.end()) without_effect_.emplace_back(name);
}

void DeepSpeedFile::read_block(const Value& block, const std::string& prefix, Problems& problems) {
  // Another optimizer is refused by name; its parameters would only add noise.
  const Value* type = prefix == "optimizer." ? block.find("type") : nullptr;
  const bool is_foreign = type != nullptr && !is_one_of(lower(type->text), "adam adamw");
  for (const Value& item : block.items) {
    if (item.kind == Value::Kind::kNull || item.is_comment() || (is_foreign && &item != type)) continue;
    read_entry(item, prefix, problems);
  }
}

void DeepSpeedFile::read_entry(Value value, const std::string& prefix, Problems& problems) {
  const Block& block = *find_block(prefix);
  const std::string name = value.name;
  const std::string path = prefix + name;
  value.name = path;

  for (const Feature& feature : kFeatures) {
    if (!is_one_of(path, feature.paths)) continue;
    if (is_on(value, feature.on)) problems.add(value, fmt::format("this is not supported yet. {}", feature.remedy));
    return;
  }
  if (!is_one_of(name, block.honoured)) {
    if (has_no_effect_anywhere(name)) {
      add_without_effect(name);
    } else {
      report_unknown(value, name, block, problems);
    }
  } else if (find_block(path + '.') == nullptr || (path == "zero_optimization" && value.flag())) {
    values_[path] = std::move(value);
  } else if (!value.is_map()) {
    problems.expected(value, "a block in braces");
  } else if (!value.is_empty()) {
    read_block(value, path + '.', problems);
    value.items.clear();
    values_[path] = std::move(value);
  }
}

}  // namespace shardfit::config
