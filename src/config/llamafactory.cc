// LLaMA-Factory's own keys, and the checks that involve more than one of them.
#include <fmt/core.h>

#include "base/text.h"
#include "config/dialects.h"
#include "config/image_keys.h"
#include "config/preference_keys.h"
#include "config/quantization.h"
#include "config/rope_keys.h"
#include "config/trainer.h"

namespace shardfit::config {
namespace {

// A list in which "all" stands for everything, which a Job writes as no item.
std::vector<std::string> modules(const Settings& settings, std::string_view key) {
  std::vector<std::string> names = settings.list(key);
  if (names == std::vector<std::string>{"all"}) names.clear();
  return names;
}

void read_lora(Settings& settings, const DataSettings& data, TuningSettings& tuning, Problems& problems) {
  tuning.lora_rank = settings.integer("lora_rank");
  tuning.lora_alpha =
      settings.number("lora_alpha") > 0 ? settings.number("lora_alpha") : 2 * settings.number("lora_rank");
  tuning.lora_dropout = settings.number("lora_dropout");
  tuning.rank_stabilized = settings.flag("use_rslora");
  tuning.lora_b_rate = settings.number("loraplus_lr_ratio");
  tuning.lora_targets = modules(settings, "lora_target");
  tuning.trained_whole = settings.list("additional_target");
  tuning.adapters = read_paths(settings, "adapter_name_or_path");
  if (settings.given("adapter_folder") != nullptr) {
    for (Path& adapter : tuning.adapters) adapter /= settings.text("adapter_folder");
  }
  tuning.create_new_adapter = settings.flag("create_new_adapter") || !settings.flag("resume_lora_training");

  const bool resizes =
      settings.flag("resize_vocab") || !data.added_tokens.empty() || !data.added_special_tokens.empty();
  if (resizes && tuning.trained_whole.empty() && (tuning.adapters.empty() || tuning.create_new_adapter)) {
    tuning.trained_whole = {"all-embedding", "lm_head"};
    problems.notes.emplace_back(
        "The vocabulary may grow, so the embedding and the head are trained whole. additional_target names others.");
  }
}

TuningSettings read_tuning(Settings& settings, const DataSettings& data, Problems& problems) {
  TuningSettings tuning;
  const std::string method = settings.text("finetuning_type");
  tuning.method = method == "lora" ? Method::kLora : method == "freeze" ? Method::kFreeze : Method::kFull;
  if (tuning.method == Method::kLora) {
    read_lora(settings, data, tuning, problems);
  } else {
    if (settings.given("adapter_name_or_path") != nullptr) {
      settings.refuse("adapter_name_or_path",
                      fmt::format("an adapter needs lora, but {}. Merge it first, with `shardfit export`.",
                                  stated(settings.cite("finetuning_type"))));
    }
    settings.set_aside(
        "lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora loraplus_lr_ratio adapter_folder "
        "create_new_adapter resume_lora_training");
  }
  if (tuning.method == Method::kFreeze) {
    tuning.trained_layers = settings.integer("freeze_trainable_layers");
    tuning.trained_modules = modules(settings, "freeze_trainable_modules");
    tuning.trained_whole = settings.list("freeze_extra_modules");
    if (tuning.trained_layers == 0 && tuning.trained_whole.empty()) {
      settings.refuse("freeze_trainable_layers", "0 leaves nothing to train. Raise it, or set freeze_extra_modules.");
    }
  } else {
    settings.set_aside("freeze_trainable_layers freeze_trainable_modules freeze_extra_modules");
  }
  return tuning;
}

void read_datasets(Settings& settings, bool trains, DataSettings& data) {
  data.dir = settings.input_path("dataset_dir");
  data.datasets = settings.list("dataset");
  data.evaluation_datasets = settings.list("eval_dataset");
  if (settings.given("max_samples") != nullptr) data.max_samples = settings.integer("max_samples");
  data.val_size = share_or_count(settings, "val_size");
  data.split_seed = settings.integer("seed");
  data.overwrite_cache = settings.flag("overwrite_cache");

  const std::string mixing = settings.text("mix_strategy");
  data.mixing = mixing == "concat"             ? Mixing::kConcatenate
                : mixing == "interleave_under" ? Mixing::kInterleaveUnder
                : mixing == "interleave_over"  ? Mixing::kInterleaveOver
                                               : Mixing::kInterleaveOnce;
  data.saved_tokens = settings.input_path("tokenized_path");
  if (mixing == "concat") settings.set_aside("interleave_probs");
  data.interleave_probabilities = read_chances(settings, "interleave_probs", data.datasets.size());

  // A job that only evaluates may take `dataset` for it, and saved tokens may have a split for it.
  const bool evaluates =
      trains && data.saved_tokens.empty() && (settings.flag("do_eval") || settings.text("eval_strategy") != "no");
  if (data.val_size > 0 && !data.evaluation_datasets.empty()) {
    settings.refuse("val_size",
                    fmt::format("rows are not held out when there is an eval_dataset, as at {}. Remove one of the two.",
                                settings.cite("eval_dataset").origin));
  } else if (evaluates && data.val_size == 0 && data.evaluation_datasets.empty() && !settings.broken("val_size") &&
             !settings.broken("eval_dataset")) {
    settings.refuse(settings.text("eval_strategy") != "no" ? "eval_strategy" : "do_eval",
                    "there are no rows to evaluate on. Add val_size, such as `val_size: 0.1`, or eval_dataset, or "
                    "remove this key.");
  }
}

void read_labels(Settings& settings, DataSettings& data) {
  for (const std::string_view key : {"neat_packing", "train_on_prompt", "mask_history"}) {
    if (data.task == Task::kChat || !settings.flag(key)) continue;
    settings.refuse(key, fmt::format("this is for conversations, but {}. Remove it.", stated(settings.cite("stage"))));
  }
  if (settings.flag("train_on_prompt") && settings.flag("mask_history")) {
    settings.refuse("mask_history",
                    fmt::format("this is true, and {}. Switch one off.", stated(settings.cite("train_on_prompt"))));
  }
  data.train_on_prompt = settings.flag("train_on_prompt");
  data.mask_history = settings.flag("mask_history") || data.traits().compares_answers();
  if (settings.flag("preserve_thinking") && data.mask_history) {
    data.preserve_thinking = true;
  } else {
    settings.set_aside("preserve_thinking");
  }
  data.cutoff_len = settings.integer("cutoff_len");
  if (settings.given("cutoff_len") == nullptr) {
    settings.warn_of_ignored("max_length", fmt::format("this limits generation alone. Samples are cut to {} tokens, "
                                                       "unless you set cutoff_len.",
                                                       with_commas(data.cutoff_len)));
  }
  data.neat_packing = settings.flag("neat_packing");
  data.packing_written = settings.flag("packing") || data.neat_packing;
  data.packing = data.packing_written || (data.task == Task::kPretrain && settings.given("packing") == nullptr);
  if (data.packing_written && data.cutoff_len < 2) settings.refuse("cutoff_len", "packing needs at least 2. Raise it.");
}

}  // namespace

bool allows_extra_arguments() { return scalar("", "", environment("ALLOW_EXTRA_ARGS").value_or("")).flag() == true; }

void read_llamafactory_template(Settings& settings, DataSettings& data) {
  data.template_name = settings.text("template");
  read_custom_template(settings, data);
  if (const Value* system = settings.given("default_system")) data.default_system = system->text;
  data.enable_thinking = settings.flag("enable_thinking");
  data.added_tokens = settings.list("add_tokens");
  data.added_special_tokens = settings.list("add_special_tokens");
}

void read_llamafactory_job(Settings& settings, Purpose purpose, Job& job, Problems& problems) {
  settings.require("model_name_or_path", "Give a model folder or a Hugging Face id.");
  const bool has_tokens = is_there(settings.input_path("tokenized_path"));
  if (purpose != Purpose::kPlan && !has_tokens && (job.trains || settings.given("eval_dataset") == nullptr)) {
    settings.require(job.trains || settings.given("dataset") != nullptr ? "dataset" : "eval_dataset",
                     "Give a file, or a name from dataset_info.json.");
  }
  if (purpose == Purpose::kTrain) {
    settings.require("output_dir", "Give a folder for the model and the logs.");
    if (job.trains && !settings.flag("do_train")) {
      settings.refuse("do_train", "this must be true to train. Write `do_train: true`.");
    }
  }
  settings.set_default("data_seed", settings.text("seed"));

  job.model = {.name_or_path = settings.input_path("model_name_or_path").string(),
               .revision = settings.text("model_revision"),
               .cache_dir = settings.path("cache_dir")};
  read_datasets(settings, job.trains, job.data);
  read_llamafactory_stage(settings, job);
  if (job.data.traits().compares_answers() && !job.data.saved_tokens.empty()) {
    if (purpose != Purpose::kPlan) settings.require("dataset", "Preference data is not read from tokenized_path.");
    problems.warn(settings.cite("tokenized_path"), "preference data is neither saved there nor read from there.");
    job.data.saved_tokens.clear();
  }
  read_labels(settings, job.data);
  job.model.rope_scaling = read_rope_scaling(settings, job.data.cutoff_len - (job.data.packing_written ? 1 : 0));
  read_llamafactory_template(settings, job.data);
  job.tuning = read_tuning(settings, job.data, problems);
  job.data.images = read_llamafactory_images(settings);
  read_tower_tuning(settings, job.tuning);
  job.tuning.base_format = read_base_format(settings, /*is_swift=*/false, job.tuning.method, "finetuning_type");
  if (settings.given("moe_aux_loss_coef") != nullptr) job.tuning.router_loss = settings.number("moe_aux_loss_coef");
  job.resources.recompute = !settings.flag("disable_gradient_checkpointing") || settings.flag("gradient_checkpointing");

  if (settings.flag("pure_bf16")) {
    if (!settings.flag("bf16")) settings.replace("bf16", settings.cite("pure_bf16"));
    problems.warn(settings.cite("pure_bf16"),
                  "the job computes in bf16, but its master weights and optimizer state stay fp32.");
  }
  job.compute = read_precision(settings);
}

}  // namespace shardfit::config
