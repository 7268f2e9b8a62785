#include "tuning/lora_config.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "arch/config_file.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "tuning/expert_adapters.h"
#include "tuning/modules.h"

namespace shardfit {
namespace {

constexpr std::size_t kMostPatterns = 10'000;

bool is_switched_on(const Json& value) {
  return !value.is_null() && value != false && value != "none" && !(value.is_structured() && value.empty());
}

void refuse_variants(const ConfigFile& file, const Json& json) {
  const auto refuse = [&file](const std::string& what) {
    throw UserError(
        file.about(fmt::format("{}, and shardfit knows plain LoRA only. Merge this adapter into its model first, with "
                               "PEFT's merge_and_unload(), and use the result.",
                               what)));
  };
  if (const std::string type = file.text("peft_type", "LORA"); type != "LORA")
    refuse("peft_type is " + in_quotes(type));
  if (file.flag("use_dora", false)) refuse("this is a DoRA adapter (use_dora)");
  for (const char* key : {"bias", "lora_bias", "use_qalora", "layer_replication", "trainable_token_indices",
                          "alora_invocation_tokens", "arrow_config", "astra_config", "kasa_config", "lora_ga_config",
                          "monteclora_config", "use_bdlora", "velora_config"}) {
    if (is_switched_on(json.value(key, Json()))) refuse(fmt::format("{} is set", key));
  }
  // The other starts subtract the first adapter from the base weights, or hold part of it fixed.
  const Json start = json.value("init_lora_weights", Json());
  const std::string method = start.is_string() ? lower(start.get<std::string>()) : "";
  if (!method.empty() && method != "gaussian" && method != "eva" && method != "orthogonal") {
    refuse(fmt::format("init_lora_weights is {}, which does more than set the first values", in_quotes(method)));
  }
}

ModulePatterns read_patterns(const ConfigFile& file, const Json& json, const std::string& key, bool ranks) {
  ModulePatterns patterns;
  const std::optional<ConfigFile> section = file.section(key);
  if (!section) return patterns;
  if (json[key].size() > kMostPatterns) file.reject(key, "has more than " + counted(kMostPatterns, "pattern"));
  for (const auto& [pattern, value] : json[key].items()) {
    patterns.emplace_back(
        pattern, ranks ? section->integer(pattern, 1, kMostLoraRank) : section->non_negative(pattern, /*fallback=*/0));
  }
  return patterns;
}

// PEFT declares alpha as an integer, and some readers insist.
Json number(double value) {
  return value == std::floor(value) && value < 0x1p53 ? Json(static_cast<int64_t>(value)) : Json(value);
}

Json patterns_json(const ModulePatterns& patterns) {
  Json object = Json::object();
  for (const auto& [pattern, value] : patterns) object[pattern] = number(value);
  return object;
}

// Short names such as "q_proj" where they pick exactly the adapted modules; otherwise a name for each module.
std::vector<std::string> target_modules(const ModelSpec& spec, const Tuning& tuning) {
  std::vector<TensorSpec> adapted;
  std::vector<TensorSpec> others;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    if (tensor.role == Role::kStack) others.push_back(tensor);  // PEFT would take their names to mean the stacks.
    if (is_linear(tensor) && !tensor.router)
      (tuning.adapters.contains(tensor.name) ? adapted : others).push_back(tensor);
  }
  std::vector<std::string> names = short_names(adapted);
  std::vector<std::string> unwanted = short_names(others);
  if (std::ranges::count(others, Role::kStack, &TensorSpec::role) > 0) unwanted.emplace_back("down_proj");
  // A vision tower has layers of the same names.
  if (spec.decoder_module.empty() && std::ranges::find_first_of(names, unwanted) == names.end()) return names;
  names.clear();
  for (const TensorSpec& tensor : adapted) names.push_back(module_of(spec.name_in_base_model(tensor.name)));
  return names;
}

// A vision tower has a "norm" and an "mlp" too, and PEFT refuses an adapter that lacks a module which it names.
std::vector<std::string> modules_to_save(const ModelSpec& spec, const std::vector<std::string>& modules) {
  if (spec.decoder_module.empty()) return modules;
  const std::vector<TensorSpec> tensors = spec.all_tensors();
  std::vector<std::string> names;
  for (const std::string& module : modules) {
    if (module == spec.head_module || module == "score" || module == last_part(module_of(spec.embedding.name))) {
      names.push_back(module);  // These are the decoder's alone, and PEFT knows them by their short names.
      continue;
    }
    const std::string dotted = fmt::format(".{}.", module);
    for (const TensorSpec& tensor : tensors) {
      const std::string name = "." + spec.name_in_language_model(tensor.name);
      const std::size_t at = name.find(dotted);
      if (at == std::string::npos) continue;
      std::string whole = spec.name_in_base_model(tensor.name);
      whole.resize(whole.size() - std::min(whole.size(), name.size() - (at + 1 + module.size())));
      if (std::ranges::count(names, whole) == 0) names.push_back(std::move(whole));
    }
  }
  return names;
}

const char* task_type_of(const ModelSpec& spec) {
  if (spec.score && spec.score->file.empty()) return "SEQ_CLS";
  return spec.has_output || spec.score ? "CAUSAL_LM" : "FEATURE_EXTRACTION";
}

}  // namespace

Adapter LoraConfig::adapter(int64_t own_rank, double own_alpha) const {
  return {own_rank, own_alpha / (rank_stabilized ? std::sqrt(own_rank) : own_rank)};
}

LoraConfig read_lora_config(const Path& adapter_folder) {
  const Path path = adapter_folder / kAdapterConfigFile;
  if (std::error_code absent; !std::filesystem::exists(path, absent)) {
    throw UserError(fmt::format(
        "{}: there is no {} here. Give the folder of a saved adapter, such as an output_dir or a checkpoint; download "
        "one from the Hub first.",
        adapter_folder.string(), kAdapterConfigFile));
  }
  const ConfigFile file(path);
  const Json json = read_json_object(path);
  refuse_variants(file, json);
  LoraConfig config{.base_model = file.text("base_model_name_or_path", ""),
                    .revision = file.text("revision", "main"),
                    .rank = file.integer("r", 1, kMostLoraRank, 8),
                    .alpha = file.non_negative("lora_alpha", 8),
                    .dropout = file.non_negative("lora_dropout", 0),
                    .rank_stabilized = file.flag("use_rslora", false),
                    .rank_pattern = read_patterns(file, json, "rank_pattern", /*ranks=*/true),
                    .alpha_pattern = read_patterns(file, json, "alpha_pattern", /*ranks=*/false),
                    .keeps_tie = file.flag("ensure_weight_tying", false),
                    .for_vectors = file.text("task_type", "") == "FEATURE_EXTRACTION",
                    .for_scores = file.text("task_type", "") == "SEQ_CLS"};
  if (config.dropout >= 1) file.reject("lora_dropout", "must be below 1");
  if (file.has("modules_to_save")) config.trained_whole = file.texts("modules_to_save");
  return config;
}

void write_lora_config(const Path& adapter_folder, const LoraConfig& config, const ModelSpec& spec,
                       const Tuning& tuning) {
  const std::vector<std::string> whole = modules_to_save(spec, config.trained_whole);
  // Only keys that old versions of PEFT know too, unless the experts need more.
  Json json = {{"peft_type", "LORA"},
               {"task_type", task_type_of(spec)},
               {"base_model_name_or_path", config.base_model},
               {"revision", config.revision == "main" ? Json() : Json(config.revision)},
               {"r", config.rank},
               {"lora_alpha", number(config.alpha)},
               {"lora_dropout", config.dropout},
               {"use_rslora", config.rank_stabilized},
               {"use_dora", false},
               {"rank_pattern", patterns_json(config.rank_pattern)},
               {"alpha_pattern", patterns_json(config.alpha_pattern)},
               {"target_modules", target_modules(spec, tuning)},
               {"modules_to_save", whole.empty() ? Json() : Json(whole)},
               {"bias", "none"},
               {"fan_in_fan_out", spec.blocks.front().transposed},
               {"init_lora_weights", true},
               {"inference_mode", true}};
  if (const auto parameters = target_parameters(spec, tuning); !parameters.empty())
    json["target_parameters"] = parameters;
  write_json(adapter_folder / kAdapterConfigFile, json);
}

std::string name_in_adapter(const ModelSpec& spec, const std::string& tensor) {
  if (spec.score && !spec.score->file.empty() && spec.is_score(tensor)) return tensor;
  return "base_model.model." +
         (spec.has_output || spec.score ? spec.name_in_language_model(tensor) : spec.name_in_base_model(tensor));
}

std::vector<TensorSpec> adapter_pair(const TensorSpec& matrix, int64_t rank) {
  const int64_t out = matrix.shape[matrix.transposed ? 1 : 0];
  const int64_t in = matrix.shape[matrix.transposed ? 0 : 1];
  return {{adapter_tensor(matrix.name, 'A'), {rank, in}}, {adapter_tensor(matrix.name, 'B'), {out, rank}}};
}

}  // namespace shardfit
