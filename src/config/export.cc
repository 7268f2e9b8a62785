// The keys of `export`, which are those of both peers at once.
#include <fmt/core.h>

#include <algorithm>

#include "config/borrowed_keys.h"
#include "config/dialects.h"
#include "config/hub_access.h"
#include "config/load.h"
#include "config/publishing.h"

namespace shardfit {
namespace config {
namespace {

// Of a training job's keys, those that are read to tell that it trains, and what.
constexpr std::string_view kKeysOfTraining = "finetuning_type do_train dataset";

KeyTable make_export_keys() {
  KeyTable table;
  table.sections = {
      {"Export",
       {
           text_key("model_name_or_path", "", "The model, if not the one that the adapter names.")
               .formerly("model model_id_or_path"),
           Key{"adapter_name_or_path", Type::kList, "", "The folders of the adapters, with commas between them."}
               .formerly("checkpoint_dir"),
           Key{"adapters", Type::kWords, "", "The same, as several words."}.formerly("ckpt_dir"),
           flag_key("merge_lora", "Adapters are always merged.", "true"),
           text_key("export_dir", "", "Where the model goes, if not in <the first adapter>-merged."),
           text_key("output_dir", "", "The same, on the command line or beside adapters."),
           flag_key("exist_ok", "Replace a model that is already there.").formerly("overwrite"),
           number_key("export_size", "5", {.high = 1e6, .open_low = true}, "The size of a file of weights, in GB."),
           {"max_shard_size", Type::kSize, "", "The same, with a unit."},
           choice_key("infer_dtype", "auto", "The type of the weights; auto keeps the model's",
                      "auto bfloat16 bf16 float16 fp16 float32 fp32")
               .formerly("torch_dtype dtype"),
           choice_key("gguf", "", "Also write one GGUF file of this type, and Ollama's Modelfile", "f16 bf16 q8_0"),
           flag_key("to_ollama", "The same as gguf=f16."),
           text_key("export_hub_model_id", "",
                    "Upload the model to this repository: on Hugging Face, or with ms:: on ModelScope."),
       }},
      borrowed("As in a LLaMA-Factory job", Dialect::kLlamaFactory,
               "model_revision cache_dir adapter_folder template default_system enable_thinking add_tokens "
               "add_special_tokens template_user template_assistant template_system template_prefix template_stop "
               "rope_scaling cutoff_len"),
      borrowed("Downloads", Dialect::kSwift, kHubKeys),
      borrowed("Uploads, on the command line or beside adapters", Dialect::kSwift, kUploadKeys),
      borrowed("As in an ms-swift job", Dialect::kSwift,
               "model_type system use_chat_template new_special_tokens max_length max_model_len"),
  };
  table.groups = {
      {Role::kUnsupported, "Export a merged model first, and convert that with the other tool.",
       "to_mcore to_hf to_peft_format to_cached_dataset", "export_quantization_bit quant_bits quant_method"},
      {Role::kNoEffect, "Adapters are merged into the weights as the model's files have them", "", "quantization_bit"},
      {Role::kNotDone, "The model is written to a folder, as safetensors.",
       "export_legacy_format safe_serialization=true"},
      {Role::kNoEffect, "They are options of a feature that is off", "test_convert_precision save_missing_weights",
       "quant_n_samples quant_batch_size group_size template_mode mcore_model mcore_adapter thread_count "
       "test_convert_dtype commit_message merge_device_map"},
  };
  table.index();
  // People export with the file that they trained with, and a line or two more.
  accept_training_keys(table, kKeysOfTraining);
  return table;
}

DataSettings read_export_template(Settings& settings, bool is_swift) {
  DataSettings data;
  if (is_swift) {
    settings.set_aside("default_system enable_thinking");
    read_swift_template(settings, data);
    data.added_tokens = settings.list("add_tokens");
    for (std::string& token : settings.list("add_special_tokens"))
      data.added_special_tokens.push_back(std::move(token));
    return data;
  }
  // In LLaMA-Factory, new_special_tokens is the older name of add_special_tokens.
  if (const Value* older = settings.given("new_special_tokens")) settings.adopt("add_special_tokens", *older);
  settings.set_aside("model_type system use_chat_template");
  read_llamafactory_template(settings, data);
  return data;
}

void refuse_start_of_training(Settings& settings, const std::string& run_folder) {
  const bool trains =
      settings.given("do_train") != nullptr ? settings.flag("do_train") : settings.given("dataset") != nullptr;
  if (!trains || settings.given("model_name_or_path") == nullptr) return;
  if (settings.cite("model_name_or_path").origin == kCommandLine) return;
  std::error_code absent;
  for (Path above = std::filesystem::absolute(settings.input_path("model_name_or_path"), absent);
       above.has_relative_path(); above = above.parent_path()) {
    if (std::filesystem::equivalent(above, settings.path("output_dir"), absent)) return;  // It names the result.
  }
  settings.refuse("model_name_or_path",
                  fmt::format("this is the model that the job starts from, so it would be exported untrained. For the "
                              "result, run `shardfit export {} export_dir=FOLDER`. For this model, name it on the "
                              "command line.",
                              run_folder));
}

// A training file does not name its own result, so exporting with it alone would give the untrained model.
void refuse_forgotten_result(Settings& settings) {
  const bool has_run_folder =
      settings.given("output_dir") != nullptr && settings.cite("output_dir").origin != kCommandLine;
  std::error_code absent;
  const bool holds_adapter =
      has_run_folder && std::filesystem::exists(settings.path("output_dir") / "adapter_config.json", absent);
  if (!holds_adapter && !(settings.text("finetuning_type") == "lora" && settings.flag("do_train"))) {
    return refuse_start_of_training(settings, has_run_folder ? settings.text("output_dir") : "RUN");
  }
  settings.refuse("adapter_name_or_path",
                  fmt::format("this key is missing, although {}, so the model would be exported untrained. Add "
                              "adapter_name_or_path={}.",
                              holds_adapter ? "output_dir holds an adapter" : "the job trains with LoRA",
                              has_run_folder ? settings.text("output_dir") : "FOLDER"));
}

Path read_folder(Settings& settings, const std::vector<Path>& adapters, bool is_swift) {
  // In a LLaMA-Factory file, output_dir is the training run's own folder.
  const bool output_dir_is_meant = is_swift || settings.cite("output_dir").origin == kCommandLine;
  if (settings.given("export_dir") != nullptr || !output_dir_is_meant) settings.set_aside("output_dir");
  for (const std::string_view key : {"export_dir", "output_dir"}) {
    if (settings.given(key) != nullptr) return settings.path(key);
  }
  if (adapters.empty()) return {};
  Path folder = adapters.front().lexically_normal();
  if (is_one_of(folder.filename().string(), ". ..") || folder.string().ends_with("../")) {
    folder = std::filesystem::absolute(folder).lexically_normal();
  }
  if (!folder.has_filename()) folder = folder.parent_path();
  return folder += "-merged";
}

// In a LLaMA-Factory file, push_to_hub and hub_model_id are the training run's own.
UploadSettings read_export_upload(Settings& settings, const ExportJob& job, bool is_swift) {
  if (settings.given("export_hub_model_id") != nullptr) {
    settings.set_aside("push_to_hub hub_model_id hub_revision");
    return {.repository = upload_name(settings.text("export_hub_model_id"), /*prefers_modelscope=*/false),
            .is_private = settings.flag("hub_private_repo")};
  }
  if (!is_swift && settings.cite("push_to_hub").origin != kCommandLine) settings.set_aside("push_to_hub");
  return read_upload(settings, job.dir, is_swift && job.model.hub != Hub::kHuggingFace);
}

}  // namespace

const KeyTable& export_keys() {
  static const KeyTable table = make_export_keys();
  return table;
}

}  // namespace config

ExportJob load_export_job(const std::vector<std::string>& arguments) {
  using namespace config;
  Problems problems;
  Settings settings(arguments, export_keys(), problems);
  settings.report_unknown_keys(allows_extra_arguments());
  const bool is_swift = settings.given("adapters") != nullptr || settings.given("merge_lora") != nullptr;
  if (!settings.flag("merge_lora")) settings.refuse("merge_lora", "merging is all that export does. Make it true.");

  ExportJob job;
  job.model = read_model(settings);
  job.model.rope_scaling = read_scaling_of_training(settings);
  job.adapters = read_adapters(settings);
  if (job.adapters.empty()) refuse_forgotten_result(settings);
  settings.set_aside(kKeysOfTraining);
  job.dir = read_folder(settings, job.adapters, is_swift);
  enter_adapter_folder(settings, job.adapters);
  if (job.adapters.empty() && !settings.broken("adapter_name_or_path")) {
    if (job.model.name_or_path.empty()) {
      settings.require("adapters", "Give the folder of an adapter.");
    } else if (job.dir.empty()) {
      settings.require("export_dir", "Give a folder for the model.");
    }
  }
  job.overwrite = settings.flag("exist_ok");
  job.dtype = read_dtype(settings);
  if (settings.given("max_shard_size") != nullptr) settings.set_aside("export_size");
  job.shard_size = {std::max<int64_t>(1, static_cast<int64_t>(settings.number("export_size") * 1e9))};
  for (const std::string& size : settings.list("max_shard_size"))
    job.shard_size = parse_bytes(size).value_or(job.shard_size);
  job.data = read_export_template(settings, is_swift);
  job.gguf = settings.given("gguf") == nullptr && settings.flag("to_ollama") ? "f16" : settings.text("gguf");
  job.upload = read_export_upload(settings, job, is_swift);
  problems.throw_if_any();

  settings.report_keys_without_effect();
  job.files = settings.files();
  job.notes = std::move(problems.notes);
  job.warnings = std::move(problems.warnings);
  return job;
}

std::string describe_export_keys() {
  return describe(config::export_keys()) +
         "Write a key in a YAML file, as key=value or as --key value. The other keys of a training job have "
         "no\neffect.\n";
}

}  // namespace shardfit
