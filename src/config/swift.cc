// ms-swift's own keys, the defaults that follow from them, and the checks that involve more than one.
#include <fmt/core.h>

#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "base/text.h"
#include "config/dialects.h"
#include "config/document.h"
#include "config/image_keys.h"
#include "config/preference_keys.h"
#include "config/quantization.h"
#include "config/rope_keys.h"
#include "config/trainer.h"

namespace shardfit::config {
namespace {

// The model types that have a single template. Others, such as qwen2, qwen3 and llama, stand for several in ms-swift 4.
constexpr std::pair<std::string_view, std::string_view> kTemplateOfType[] = {
    {"qwen2_5", "qwen2_5"},
    {"qwen2_vl", "qwen2_vl"},
    {"qwen2_5_vl", "qwen2_5_vl"},
    {"qwen3_vl", "qwen3_vl"},
    {"qwen3_moe_vl", "qwen3_vl"},
    {"gemma3_vision", "gemma3_vision"},
    {"qwen3_emb", "qwen3_emb"},
    {"qwen3_nothinking", "qwen3_nothinking"},
    {"llama3", "llama3"},
    {"llama3_1", "llama3_2"},
    {"llama3_2", "llama3_2"},
    {"deepseek_r1_distill", "deepseek_r1"},
    {"mistral_nemo", "mistral_nemo"},
};

// Empty after reporting a file that cannot be read.
std::string text_of_file(Settings& settings, std::string_view key, const std::string& name) {
  try {
    return read_text_file(settings.add_file(settings.locate(name)));
  } catch (const UserError& error) {
    settings.refuse(key, error.what());
    return "";
  }
}

std::string with_line_breaks(std::string text) {
  for (std::size_t at = 0; (at = text.find("\\n", at)) != std::string::npos;) text.replace(at, 2, "\n");
  return text;
}

void read_targets(Settings& settings, TuningSettings& tuning) {
  tuning.lora_target_regex = settings.text("target_regex");
  if (!tuning.lora_target_regex.empty()) settings.set_aside("target_modules");
  std::vector<std::string> names = settings.list("target_modules");
  tuning.lora_parameters = settings.list("target_parameters");
  if (names.size() == 1 && is_one_of(names.front(), "all-linear ALL")) return;
  const bool with_routers = std::ranges::count(names, "all-router") > 0;
  for (const std::string& name : names) {
    if (with_routers && name == "all-linear") continue;
    if (!is_one_of(name, "all-linear all-embedding ALL DEFAULT AUTO EMBEDDING")) continue;
    settings.refuse("target_modules",
                    fmt::format("{} is not supported here yet. Give all-linear alone, or linear layers by "
                                "name, such as q_proj v_proj; modules_to_save trains others whole.",
                                name));
  }
  tuning.lora_targets = std::move(names);
}

TuningSettings read_swift_tuning(Settings& settings) {
  TuningSettings tuning;
  if (settings.text("tuner_type") == "lora") {
    settings.set_aside(
        "freeze_parameters freeze_parameters_ratio freeze_parameters_regex trainable_parameters "
        "trainable_parameters_regex");
    tuning.method = Method::kLora;
    tuning.lora_rank = settings.integer("lora_rank");
    tuning.lora_alpha = settings.number("lora_alpha");
    tuning.lora_dropout = settings.number("lora_dropout");
    tuning.rank_stabilized = settings.flag("use_rslora");
    tuning.lora_b_rate = settings.number("lorap_lr_ratio");
    read_targets(settings, tuning);
    tuning.trained_whole = settings.list("modules_to_save");
    tuning.adapters = read_paths(settings, "adapters");
    if (tuning.adapters.size() > 1) {
      settings.refuse("adapters", "training starts from one adapter. Merge the others first, with `shardfit export`.");
    }
    return tuning;
  }
  if (settings.given("adapters") != nullptr) {
    settings.refuse("adapters", fmt::format("an adapter needs lora, but {}. Merge it first, with `shardfit export`.",
                                            stated(settings.cite("tuner_type"))));
  }
  settings.set_aside(
      "lora_rank lora_alpha lora_dropout target_modules target_regex target_parameters modules_to_save "
      "use_rslora lorap_lr_ratio");
  if (const Value share = settings.cite("freeze_parameters"); share.number()) {  // As ms-swift 2 wrote the ratio.
    settings.adopt("freeze_parameters_ratio", share);
  } else {
    tuning.frozen_prefixes = settings.list("freeze_parameters");
  }
  tuning.frozen_ratio = settings.number("freeze_parameters_ratio");
  tuning.trained_prefixes = settings.list("trainable_parameters");
  tuning.frozen_regex = settings.text("freeze_parameters_regex");
  tuning.trained_regex = settings.text("trainable_parameters_regex");
  return tuning;
}

void read_swift_datasets(Settings& settings, bool needs_rows, DataSettings& data, Problems& problems) {
  for (const char* key : {"cached_dataset", "dataset", "custom_train_dataset_path"}) {
    std::ranges::move(settings.list(key), std::back_inserter(data.datasets));
  }
  if (data.datasets.empty() && needs_rows) settings.require("dataset", "Give a file of rows.");
  for (const std::string& file : settings.list("custom_dataset_info")) {
    data.registries.push_back(trim(file).starts_with('[') ? file : settings.add_file(settings.locate(file)).string());
  }
  const auto introduces_model = [](const std::string& name) {
    return name.find("self-cognition") != std::string::npos;
  };
  if (std::ranges::none_of(data.datasets, introduces_model)) settings.set_aside("model_name model_author");
  data.model_names = settings.list("model_name");
  data.model_authors = settings.list("model_author");
  if (settings.integer("train_dataset_sample") > 0) {
    data.max_samples = settings.integer("train_dataset_sample");
    if (data.datasets.size() > 1)
      settings.refuse("train_dataset_sample", "there are several data sets. Write each as path#N.");
  }
  constexpr std::string_view kColumns = R"(a map from old names to new, such as {"q": "query"})";
  const Value columns = settings.map("columns", kColumns);
  for (const Value& column : columns.items) {
    if (column.text.empty()) problems.expected(column, "the column's new name");
    data.renamed_columns[column.name] = column.text;
  }
  data.interleave_probabilities = read_chances(settings, "interleave_prob", data.datasets.size());
  if (data.interleave_probabilities.empty()) {
    settings.set_aside("stopping_strategy");
  } else {
    data.mixing =
        settings.text("stopping_strategy") == "first_exhausted" ? Mixing::kInterleaveUnder : Mixing::kInterleaveOver;
  }
  data.split_seed = settings.integer("data_seed");
  data.shuffle_on_load = settings.flag("dataset_shuffle");
  data.strict = settings.flag("strict");
}

// Evaluation follows saving. Without evaluation no rows are held out, and without rows there is no evaluation.
void read_evaluation(Settings& settings, bool needs_rows, DataSettings& data) {
  settings.set_default("eval_strategy", settings.text("save_strategy"));
  if (settings.text("eval_strategy") == "best") settings.set_default("eval_strategy", "steps");
  const bool has_rows = settings.given("val_dataset") != nullptr || settings.given("cached_val_dataset") != nullptr;
  if (has_rows) settings.set_aside("split_dataset_ratio");
  if (settings.text("eval_strategy") == "no" && !settings.flag("do_eval") && !settings.flag("eval_on_start") &&
      !needs_rows) {
    settings.set_aside("split_dataset_ratio val_dataset cached_val_dataset eval_steps");
  } else if (!has_rows && settings.number("split_dataset_ratio") == 0) {
    settings.set_aside("eval_strategy eval_steps do_eval");
    settings.set_default("eval_strategy", "no");
  }
  data.evaluation_datasets = settings.list("cached_val_dataset");
  std::ranges::move(settings.list("val_dataset"), std::back_inserter(data.evaluation_datasets));
  data.val_size = settings.number("split_dataset_ratio");
}

void read_loss_scale(Settings& settings, DataSettings& data) {
  constexpr std::string_view kWeightRules = "ignore_think_prefix react hermes qwen agentflan alpha_umi";
  std::string form = settings.text("loss_scale");
  if (form == "last_round_with_ignore_empty_think") form = "last_round+ignore_empty_think";
  const std::vector<std::string> parts = split_list(form, '+');
  for (const std::string& part : parts) {
    if (part == "ignore_empty_think") {
      data.learn_empty_thoughts = false;
    } else if (is_one_of(part, kWeightRules)) {
      data.weight_rules.push_back(part);
    } else if (&part == &parts.front() && is_one_of(part, "default last_round all")) {
      data.mask_history = part == "last_round";
      data.train_on_prompt = part == "all";
    } else {
      settings.refuse(
          "loss_scale",
          fmt::format("{} is not known. Use default, last_round or all, and after a + any of ignore_empty_think, {}.",
                      in_quotes(form), alternatives(kWeightRules)));
    }
  }
  if (data.train_on_prompt && data.traits().compares_answers()) {
    settings.refuse("loss_scale", "preferences are between answers, not prompts. Use default or last_round.");
  }
}

void read_thinking(Settings& settings, DataSettings& data) {
  data.adds_empty_thoughts = settings.flag("add_non_thinking_prefix");
  data.hides_empty_thoughts = !settings.flag("disable_ignore_empty_think");
  if (settings.given("preserve_thinking") != nullptr) data.preserve_thinking = settings.flag("preserve_thinking");
  if (data.template_name == "qwen3_8") {
    settings.refuse_ignored("enable_thinking",
                            "It adds the reasoning effort to the system text, as the model's own template does. "
                            "Leave template out.");
  }
}

void read_lengths(Settings& settings, DataSettings& data) {
  settings.set_default("max_length", settings.text("max_model_len"));
  data.cutoff_len = std::max<int64_t>(0, settings.integer("max_length"));
  const std::string strategy = settings.text("truncation_strategy");
  data.overlong = strategy == "delete"  ? Overlong::kDrop
                  : strategy == "right" ? Overlong::kKeepStart
                  : strategy == "split" ? Overlong::kSplit
                                        : Overlong::kKeepEnd;
  if (data.overlong == Overlong::kSplit && (data.use_chat_template || data.task == Task::kEmbedding)) {
    settings.refuse("truncation_strategy", "split is for plain text, as in `shardfit pt`. Use delete, left or right.");
  }
  if (data.task == Task::kEmbedding && settings.flag("packing")) {
    settings.refuse("packing", "the rows of an embedding model are not packed. Remove it: no text is padded anyway.");
  }
  data.packing = data.neat_packing = settings.flag("packing");
  if (!data.packing) settings.set_aside("packing_length");
  data.packing_length = settings.integer("packing_length");
}

// bf16 and fp16, which a DeepSpeed file may have set, must agree with torch_dtype.
void read_dtype(Settings& settings, Job& job, Problems& problems) {
  const Value dtype = settings.cite("torch_dtype");
  const bool is_bf16 = is_one_of(dtype.text, "bfloat16 bf16");
  if (is_bf16 || is_one_of(dtype.text, "float16 fp16")) {
    job.compute = is_bf16 ? DType::kBFloat16 : DType::kFloat16;
    const Value same = settings.cite(is_bf16 ? "bf16" : "fp16");
    const Value other = settings.cite(is_bf16 ? "fp16" : "bf16");
    const bool is_off_in_deepspeed = same.name.ends_with(".enabled") && same.flag() == false;
    if (other.flag() == true || is_off_in_deepspeed) {
      settings.refuse("torch_dtype", fmt::format("this is {}, but {}. Make them agree.", dtype.text,
                                                 stated(is_off_in_deepspeed ? same : other)));
    }
    return;
  }
  job.compute = read_precision(settings);
  if (job.compute != DType::kFloat32) return;
  job.compute_from_model = dtype.text == "auto" && settings.given("bf16") == nullptr;
  if (dtype.text != "auto" && settings.given("fp16") == nullptr) {
    problems.notes.push_back(
        fmt::format("{}, so the job computes in fp32. ms-swift would switch fp16 on.", stated(dtype)));
  }
}

std::string model_name(const std::string& name_or_path) {
  const std::vector<std::string> parts = split_list(name_or_path, '/');
  return parts.empty() || is_one_of(parts.back(), ". ..") ? "model" : parts.back();
}

// Keys that have no effect in ms-swift either, except in these cases.
void refuse_implied_settings(Settings& settings, const Job& job) {
  const auto has_arguments = [](const Path& folder) { return is_file(folder / "args.json"); };
  if (has_arguments(job.model.name_or_path) || std::ranges::any_of(job.tuning.adapters, has_arguments)) {
    settings.refuse_ignored("load_args load_data_args", "Remove it, and give the settings of that args.json yourself.");
  }
  if (std::ranges::any_of(job.data.weight_rules,
                          [](const std::string& rule) { return rule != "ignore_think_prefix"; })) {
    settings.refuse_ignored("is_binary_loss_scale",
                            "It would switch off the weights of loss_scale. Remove one of them.");
  }
  if (job.predicts)
    settings.refuse_ignored("enable_thinking", "Remove it: answers are asked for as they were trained.");
  if (settings.given("task_type") == nullptr) {
    settings.refuse_ignored("num_labels", "It asks for a classifier. Remove it to train a language model.");
  }
}

}  // namespace

void read_swift_template(Settings& settings, DataSettings& data) {
  data.rules = DataRules::kSwift;
  const auto* const typed =
      std::ranges::find(kTemplateOfType, settings.text("model_type"), [](const auto& pair) { return pair.first; });
  if (settings.text("template") == "AUTO") settings.set_aside("template");
  data.template_name = settings.text("template");
  read_custom_template(settings, data);
  if (typed != std::end(kTemplateOfType) && data.template_name.empty() && !data.custom_template) {
    data.template_name = typed->second;
  } else {
    settings.set_aside("model_type");
  }
  data.use_chat_template = settings.flag("use_chat_template");

  if (settings.given("system") != nullptr) {
    const std::string system = settings.text("system");
    data.default_system =
        system.ends_with(".txt") ? text_of_file(settings, "system", system) : with_line_breaks(system);
  }
  for (const std::string& item : settings.list("new_special_tokens")) {
    if (!item.ends_with(".txt")) {
      data.added_special_tokens.push_back(item);
      continue;
    }
    std::istringstream tokens(text_of_file(settings, "new_special_tokens", item));
    for (std::string token; tokens >> token;) data.added_special_tokens.push_back(token);
  }
}

void read_swift_job(Settings& settings, Purpose purpose, Dialect dialect, Job& job, Problems& problems) {
  settings.require("model", "Give a model folder or an id.");
  job.model.name_or_path = settings.input_path("model").string();
  // ModelScope's name for the default branch.
  job.model.revision = settings.text("model_revision") == "master" ? "main" : settings.text("model_revision");
  settings.set_default("output_dir", "output/" + model_name(settings.text("model")));

  DataSettings& data = job.data;
  if (settings.text("template_backend") == "jinja") settings.set_aside("template model_type");
  read_swift_template(settings, data);
  if (dialect == Dialect::kSwiftRlhf) read_rlhf(settings, job);
  if (dialect == Dialect::kSwiftPretrain && !data.use_chat_template) data.task = Task::kPretrain;
  if (settings.text("task_type") == "embedding") data.task = Task::kEmbedding;
  if (data.task == Task::kEmbedding) data.prompt_name = settings.text("prompt_name");
  read_swift_datasets(settings, job.trains && purpose != Purpose::kPlan, data, problems);
  read_evaluation(settings, job.predicts || job.evaluates_only, data);
  if (data.task == Task::kEmbedding) {
    settings.set_aside("loss_scale");
  } else {
    read_loss_scale(settings, data);
  }
  read_thinking(settings, data);
  read_lengths(settings, data);
  job.model.rope_scaling = read_rope_scaling(settings, std::max(settings.integer("max_model_len"), data.cutoff_len));
  const Value keywords = settings.map("model_kwargs", R"(a map, such as {"max_pixels": 1003520})");
  bool reads_keyword = read_swift_images(settings, keywords, data.images, problems);
  if (!data.traits().compares_answers()) job.embedding = read_embedding(settings, data.task, keywords, reads_keyword);
  if (!reads_keyword) settings.set_aside("model_kwargs");
  job.tuning = read_swift_tuning(settings);
  read_tower_tuning(settings, job.tuning);
  job.tuning.base_format = read_base_format(settings, /*is_swift=*/true, job.tuning.method, "tuner_type");
  job.tuning.router_loss = settings.number("router_aux_loss_coef");
  read_dtype(settings, job, problems);
  job.resources.recompute = settings.flag("gradient_checkpointing");
  job.resources.one_rank_by_default = true;
  refuse_implied_settings(settings, job);
}

}  // namespace shardfit::config
