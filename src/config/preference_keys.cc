#include "config/preference_keys.h"

#include <fmt/core.h>

#include "config/trainer.h"

namespace shardfit::config {
namespace {

constexpr std::string_view kOnlineRemedy =
    "is not supported, because it learns from answers that are generated during the run. From given answers, use";

constexpr const char* kRewardMetrics = "rewards/chosen rewards/rejected rewards/margins";
constexpr const char* kAnswerMetrics = " logps/chosen logps/rejected logits/chosen logits/rejected";

constexpr KeyGroup kOtherRlhfKeys[] = {
    {Role::kUnsupported, "Remove it, and name one loss in loss_type.", "", "ld_alpha loss_weights"},
    {Role::kUnsupported, "Remove it: the reference stays as it is.", "sync_ref_model"},
    {Role::kUnsupported, "Give the reference's folder as ref_model.", "", "ref_model_revision"},
    {Role::kNoEffect, "The reference model is never held beside the trained one",
     "precompute_ref_log_probs offload_model offload_optimizer", "ref_model_type"},
    {Role::kNoEffect, "They are options of PPO, GRPO and distillation",
     "use_vllm log_completions whiten_rewards async_generate dynamic_sample overlong_filter seq_kd kl_in_reward "
     "vllm_enforce_eager vllm_enable_prefix_caching offload_teacher_model log_entropy "
     "vllm_enable_expert_parallel vllm_disable_custom_all_reduce vllm_use_async_engine vllm_disable_cascade_attn "
     "vllm_enable_lora vllm_server_pass_dataset enable_flattened_weight_sync wandb_log_unique_prompts use_gym_env "
     "chord_enable_phi_function rlsd_negative_only fipo_clip_high_only log_rollout_offpolicy_metrics",
     "reward_model reward_adapters reward_model_type reward_model_revision reward_template reward_funcs reward_weights "
     "reward_model_plugin num_generations num_iterations max_completion_length response_length num_ppo_epochs kl_coef "
     "cliprange cliprange_value vf_coef gamma lam num_mini_batches local_rollout_forward_batch_size "
     "num_sample_generations missing_eos_penalty epsilon epsilon_high scale_rewards importance_sampling_level "
     "steps_per_generation generation_batch_size max_resample_times sleep_level vllm_mode vllm_gpu_memory_utilization "
     "vllm_max_model_len vllm_tensor_parallel_size vllm_server_host vllm_server_port move_model_batches teacher_model "
     "teacher_adapters teacher_deepspeed lmbda sft_alpha discopop_tau "
     "teacher_model_type teacher_model_revision teacher_model_server teacher_tag_key teacher_kl_coef gkd_logits_topk "
     "vllm_pipeline_parallel_size vllm_data_parallel_size vllm_max_num_seqs vllm_limit_mm_per_prompt vllm_quantization "
     "vllm_reasoning_parser vllm_mm_processor_cache_gb vllm_speculative_config vllm_engine_kwargs vllm_server_base_url "
     "vllm_server_timeout vllm_server_group_port min_p delta cosine_min_len_value_wrong cosine_max_len_value_wrong "
     "cosine_min_len_value_correct cosine_max_len_value_correct cosine_max_len repetition_n_grams "
     "repetition_max_penalty chord_sft_dataset chord_sft_per_device_train_batch_size chord_mu_warmup_steps "
     "chord_mu_decay_steps chord_mu_peak chord_mu_valley ref_model_sync_steps ref_model_mixup_alpha "
     "multi_turn_scheduler max_turns completion_length_limit_scope gym_env soft_max_length soft_cache_length "
     "top_entropy_quantile tau_pos tau_neg real_tau advantage_estimator advantage_reweight rlsd_lambda "
     "rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps sdar_loss_coef sdar_gate_beta "
     "fipo_decay_rate fipo_clip_range fipo_safety_threshold num_generations_eval rollout_importance_sampling_mode "
     "rollout_importance_sampling_threshold off_policy_sequence_mask_delta"},
};

void read_pair_loss(std::string_view name, PreferenceSettings& preference) {
  if (name == "hinge") preference.loss = PairLoss::kHinge;
  if (name == "ipo") preference.loss = PairLoss::kSquared;
  if (name == "orpo") preference.loss = PairLoss::kOdds;
  preference.per_token = is_one_of(name, "ipo orpo simpo");
}

void read_reference(Settings& settings, std::string_view adapters_key, PreferenceSettings& preference) {
  if (!preference.has_reference) {
    settings.set_aside("ref_model");
    settings.set_aside(adapters_key);
  }
  preference.reference_model = settings.input_path("ref_model").string();
  preference.reference_adapters = read_paths(settings, adapters_key);
  if (preference.reference_adapters.size() > 1) {
    settings.refuse(adapters_key, "the reference takes one adapter. Merge the others first, with `shardfit export`.");
  }
}

// Only the sigmoid has a smoothed form.
double read_smoothing(Settings& settings, std::string_view key, bool applies) {
  if (!applies && settings.number(key) > 0) {
    settings.refuse(key, "this job's loss has no label smoothing. Remove it, or use the sigmoid loss.");
  }
  return settings.number(key);
}

std::string usual_metrics(const TaskTraits& task) {
  std::string names = kRewardMetrics;
  names += task.rows == RowForm::kPair ? " rewards/accuracies" : " kl";
  return task.gives_score ? names : names + kAnswerMetrics;
}

void refuse_packing(Settings& settings, std::string_view key) {
  if (settings.flag(key)) settings.refuse(key, "preference samples are not packed. Remove it: none is padded anyway.");
}

}  // namespace

Section llamafactory_preference_keys() {
  return {
      "Preference training (stage dpo, kto or rm)",
      {
          choice_key("pref_loss", "sigmoid", "The loss of stage dpo", "sigmoid hinge ipo orpo simpo", "kto_pair")
              .formerly("dpo_loss"),
          number_key("pref_beta", "0.1", kPositive, "Multiplies log-probabilities, to give rewards.")
              .formerly("dpo_beta kto_beta orpo_beta"),
          number_key("pref_ftx", "0", kNotNegative, "The weight of the cross-entropy of the chosen answers.")
              .formerly("dpo_ftx kto_ftx"),
          number_key("dpo_label_smoothing", "0", {.high = 0.5}, "With sigmoid, the chance that a pair is reversed."),
          number_key("simpo_gamma", "0.5", kNotNegative, "SimPO's margin between the two rewards."),
          number_key("kto_chosen_weight", "1", kNotNegative, "KTO's weight of a desirable answer."),
          number_key("kto_rejected_weight", "1", kNotNegative, "KTO's weight of an undesirable one."),
          text_key("ref_model", "", "The reference, if not the job's model without adapters. Of the same shape."),
          {"ref_model_adapters", Type::kList, "", "An adapter on the reference, with the job's targets and rank."},
      }};
}

KeyTable with_rlhf_keys(KeyTable table) {
  for (Section& section : table.sections) {
    for (Key& key : section.keys) {
      if (key.name == "loss_scale") {
        key.fallback = "";
        key.meaning = "As for sft. If not given, default for orpo and last_round for the others.";
      }
      if (key.name != "loss_type") continue;
      key = choice_key("loss_type", "", "The loss of dpo and cpo, if not sigmoid", "sigmoid hinge ipo simpo kto", "*");
    }
  }
  table.sections.insert(
      table.sections.begin() + 1,
      {"Preference training",
       {
           choice_key("rlhf_type", "dpo", "The method. The last three are refused",
                      "dpo orpo simpo cpo kto rm ppo grpo gkd"),
           number_key("beta", "", kPositive, "Multiplies log-probabilities, to give rewards: 2 for simpo, else 0.1."),
           number_key("label_smoothing", "0", {.high = 0.5}, "With sigmoid, the chance that a pair is reversed."),
           number_key("rpo_alpha", "0", kNotNegative, "For dpo, the weight of the chosen answers' cross-entropy."),
           number_key("cpo_alpha", "1", kNotNegative, "The same for cpo and simpo."),
           number_key("simpo_gamma", "1", kNotNegative, "SimPO's margin between the two rewards."),
           number_key("desirable_weight", "1", kNotNegative, "KTO's weight of a desirable answer."),
           number_key("undesirable_weight", "1", kNotNegative, "KTO's weight of an undesirable one."),
           number_key("center_rewards_coefficient", "0", kNotNegative,
                      "For rm, the weight of the square of the sum of a pair's scores."),
           text_key("ref_model", "", "The reference, if not the job's model without adapters. Of the same shape."),
           {"ref_adapters", Type::kWords, "", "An adapter on the reference, with the job's targets and rank."},
       }});
  table.groups.insert(table.groups.end(), std::begin(kOtherRlhfKeys), std::end(kOtherRlhfKeys));
  return table;
}

void read_llamafactory_stage(Settings& settings, Job& job) {
  const std::string stage = settings.text("stage");
  if (stage == "ppo") settings.refuse("stage", fmt::format("PPO {} dpo or kto.", kOnlineRemedy));
  if (stage == "orpo") settings.set_default("pref_loss", "orpo");  // As its releases of early 2024 had it.
  Task& task = job.data.task;
  task = is_one_of(stage, "dpo orpo") ? Task::kPreference
         : stage == "kto"             ? Task::kRating
         : stage == "rm"              ? Task::kReward
         : stage == "pt"              ? Task::kPretrain
                                      : Task::kChat;

  const std::string loss = task == Task::kPreference ? settings.text("pref_loss") : "";
  const bool has_rewards = task == Task::kPreference || task == Task::kRating;
  if (loss.empty()) settings.set_aside("pref_loss dpo_label_smoothing");
  if (loss != "simpo") settings.set_aside("simpo_gamma");
  if (task != Task::kRating) settings.set_aside("kto_chosen_weight kto_rejected_weight");
  if (!has_rewards) settings.set_aside("pref_beta pref_ftx");
  PreferenceSettings& preference = job.preference;
  preference.has_reference = has_rewards && !is_one_of(loss, "orpo simpo");
  read_reference(settings, "ref_model_adapters", preference);
  if (!job.data.traits().compares_answers()) return;

  if (task == Task::kPreference) settings.refuse_ignored("pref_bco_weight ld_alpha", "Remove it.");
  if (preference.has_reference) {
    settings.refuse_ignored("ref_model_quantization_bit", "Remove it: the reference is stored as the job's model is.");
  }
  settings.set_aside("packing neat_packing train_on_prompt mask_history");  // It reads them for sft alone.
  read_pair_loss(loss, preference);
  preference.beta = has_rewards ? settings.number("pref_beta") : 1;
  preference.margin = loss == "simpo" ? settings.number("simpo_gamma") : 0;
  preference.label_smoothing = read_smoothing(settings, "dpo_label_smoothing", loss == "sigmoid");
  preference.sft_weight = settings.number("pref_ftx") + (loss == "orpo" ? 1 : 0);
  preference.desirable_weight = settings.number("kto_chosen_weight");
  preference.undesirable_weight = settings.number("kto_rejected_weight");
  preference.dropout = task == Task::kReward;
  preference.sums_kl = true;
  preference.metrics = usual_metrics(job.data.traits());
  if (loss == "orpo") preference.metrics += " sft_loss odds_ratio_loss";
  if (task == Task::kReward) preference.metrics += " accuracy";
}

void read_rlhf(Settings& settings, Job& job) {
  const std::string type = settings.text("rlhf_type");
  if (is_one_of(type, "ppo grpo gkd")) {
    const char* name = type == "ppo" ? "PPO" : type == "grpo" ? "GRPO" : "GKD";
    settings.refuse("rlhf_type", fmt::format("{} {} dpo, orpo, simpo, cpo or kto.", name, kOnlineRemedy));
  }
  job.data.task = type == "kto" ? Task::kRating : type == "rm" ? Task::kReward : Task::kPreference;
  settings.set_aside("task_type");
  refuse_packing(settings, "packing");
  settings.set_default("loss_scale", type == "orpo" ? "default" : "last_round");

  const std::string_view losses = type == "dpo"   ? "sigmoid hinge ipo"
                                  : type == "cpo" ? "sigmoid hinge ipo simpo"
                                                  : std::string_view(type);
  if (settings.given("loss_type") != nullptr && !is_one_of(settings.text("loss_type"), losses)) {
    settings.refuse("loss_type", fmt::format("{} has no such loss. Remove it, or choose another rlhf_type.", type));
  }
  settings.set_default("loss_type", is_one_of(type, "dpo cpo") ? "sigmoid" : type == "simpo" ? "simpo" : "");
  const std::string loss = type == "orpo" ? type : settings.text("loss_type");
  const bool is_cpo = is_one_of(type, "cpo simpo");
  if (type != "dpo") settings.set_aside("rpo_alpha");
  if (!is_cpo) settings.set_aside("cpo_alpha");
  if (loss != "simpo") settings.set_aside("simpo_gamma");
  if (type != "kto") settings.set_aside("desirable_weight undesirable_weight");
  settings.set_aside(type == "rm" ? "beta" : "center_rewards_coefficient");
  settings.set_default("beta", type == "rm" ? "1" : type == "simpo" ? "2" : "0.1");

  PreferenceSettings& preference = job.preference;
  read_pair_loss(loss, preference);
  preference.has_reference = is_one_of(type, "dpo kto");
  read_reference(settings, "ref_adapters", preference);
  preference.beta = settings.number("beta");
  preference.margin = loss == "simpo" ? settings.number("simpo_gamma") : 0;
  preference.label_smoothing = read_smoothing(settings, "label_smoothing", is_one_of(loss, "sigmoid simpo"));
  preference.sft_weight = type == "orpo" ? 1 : settings.number(is_cpo ? "cpo_alpha" : "rpo_alpha");
  preference.centering = settings.number("center_rewards_coefficient");
  preference.desirable_weight = settings.number("desirable_weight");
  preference.undesirable_weight = settings.number("undesirable_weight");
  preference.sft_by_token = preference.takes_turns = preference.short_steps_count_less = true;
  preference.score_in_model = true;
  preference.metrics = usual_metrics(job.data.traits());
  if (preference.sft_weight > 0) preference.metrics += " nll_loss";
  if (type == "orpo") preference.metrics += " log_odds_ratio log_odds_chosen";
  if (preference.centering > 0) preference.metrics += " center_rewards_loss";
}

}  // namespace shardfit::config
