#include "config/chat.h"

#include <fmt/core.h>

#include <utility>

#include "base/text.h"
#include "base/text_decoder.h"
#include "config/borrowed_keys.h"
#include "config/course.h"
#include "config/dialects.h"
#include "config/hub_access.h"
#include "config/image_keys.h"
#include "config/quantization.h"

namespace shardfit {
namespace config {
namespace {

// Of a training job's keys, those that are read to find its result.
constexpr std::string_view kTrainingKeys = "do_train dataset output_dir";

Section model_keys() {
  return {
      "The model",
      {
          text_key("model_name_or_path", "", "A folder or a Hugging Face id, if not the one that the adapter names.")
              .formerly("model model_id_or_path"),
          Key{"adapter_name_or_path", Type::kList, "", "The folder of an adapter."}.formerly("checkpoint_dir"),
          Key{"adapters", Type::kWords, "", "The same."}.formerly("ckpt_dir"),
          choice_key("infer_dtype", "auto", "The type to compute in; auto is float32 on a CPU with room for it",
                     "auto bfloat16 bf16 float16 fp16 float32 fp32")
              .formerly("torch_dtype dtype"),
          number_key("max_length", "", whole_numbers(2, 1 << 24),
                     "The tokens of the whole conversation, if not the model's limit, 8,192 or what fits."),
          number_key("max_model_len", "", whole_numbers(2, 1 << 24), "The same, if max_length is not given."),
          Key{"default_system", Type::kProse, "", "The system text, if not the one that was trained."}.formerly(
              "system"),
          flag_key("enable_thinking", "If false, a reasoning model answers at once. By default, as trained.", ""),
          text_key("tools", "", "The functions that the model may call: a JSON list, or a file that holds one."),
      }};
}

Section sampling_keys() {
  return {"Sampling, where not as the model's generation_config.json says",
          {
              flag_key("do_sample", "If false, always take the likeliest token. The next three imply true.", ""),
              number_key("temperature", "", kNotNegative, "Divides the logits; 0 takes the likeliest token."),
              number_key("top_p", "", kShare, "Draw from the likeliest tokens that together have this probability."),
              number_key("top_k", "", whole_numbers(-1), "If positive, draw from this many tokens at most."),
              number_key("repetition_penalty", "", kPositive, "Above 1, tokens that have occurred become less likely."),
              number_key("max_new_tokens", "", whole_numbers(1, 1e7), "The tokens of the longest answer."),
              number_key("seed", "", whole_numbers(0, 4294967295), "Makes the answers repeatable."),
              flag_key("skip_special_tokens", "Leave special tokens out of the answers.", "true"),
          }};
}

KeyTable make_chat_keys() {
  KeyTable table;
  table.sections = {
      model_keys(),
      sampling_keys(),
      borrowed("As in a LLaMA-Factory job", Dialect::kLlamaFactory,
               "model_revision cache_dir adapter_folder template add_tokens add_special_tokens template_user "
               "template_assistant template_system template_prefix template_stop device device_memory host_memory "
               "quantization_bit quantization_method quantization_type double_quantization rope_scaling cutoff_len"),
      borrowed("Downloads", Dialect::kSwift, kHubKeys),
      borrowed("Images, as in a LLaMA-Factory job", Dialect::kLlamaFactory, kLlamaFactoryImageKeys),
      borrowed("Images, as in an ms-swift job", Dialect::kSwift, kSwiftImageKeys),
      borrowed("As in an ms-swift job", Dialect::kSwift,
               "model_type use_chat_template new_special_tokens quant_bits quant_method bnb_4bit_quant_type "
               "bnb_4bit_use_double_quant"),
  };
  table.groups = {
      {Role::kUnsupported, "To answer the rows of a file, run a job with do_predict.", "", "result_path"},
      {Role::kUnsupported,
       "Remove it: an answer is drawn token by token, until a stop token of the template or the model.", "",
       "num_beams=1 stop_words response_prefix structured_outputs_regex"},
      {Role::kNoEffect, "They are options of other engines", "merge_lora load_args",
       "max_batch_size vllm_max_model_len vllm_gpu_memory_utilization vllm_tensor_parallel_size"},
  };
  table.index();
  accept_training_keys(table, kTrainingKeys);
  return table;
}

bool holds(const Path& folder, const char* file) {
  std::error_code absent;
  return std::filesystem::exists(folder / file, absent);
}

bool holds_adapter(const Path& folder) { return holds(folder, "adapter_config.json"); }

// Takes a leading model or adapter off the arguments. A job file stays.
std::string take_subject(std::vector<std::string>& arguments) {
  if (arguments.empty() || arguments.front().starts_with('-')) return "";
  std::string first = arguments.front();
  std::error_code absent;
  const bool is_other = first.find('=') != std::string::npos || std::filesystem::is_regular_file(first, absent) ||
                        is_one_of(lower(Path(first).extension().string()), ".yaml .yml .json");
  if (is_other && !std::filesystem::is_directory(first, absent)) return "";
  arguments.erase(arguments.begin());
  return first;
}

// Whoever gives the file that they trained with wants to hear its result, not the model that it started from.
void use_result_of_training(Settings& settings, Job& job, Problems& problems) {
  const Path result = settings.path("output_dir");
  if (holds_adapter(result)) {
    job.tuning.adapters = {result};
  } else if (holds(result, "config.json")) {
    job.model = {.name_or_path = result.string()};
    job.tuning.adapters.clear();
  } else {
    settings.refuse(
        "output_dir",
        "this is a training job, and its folder holds no finished model. Run the job first. After sft or pt, "
        "or to hear a checkpoint, give the folder in place of the job file.");
    return;
  }
  problems.notes.push_back(fmt::format("this is a training job, so you talk to its result in {}.", result.string()));
}

void read_subject(Settings& settings, const std::string& subject, Job& job, Problems& problems) {
  job.model = read_model(settings);
  std::vector<Path>& adapters = job.tuning.adapters = read_adapters(settings);
  enter_adapter_folder(settings, adapters);
  const auto on_command_line = [&](std::string_view key) {
    return settings.given(key) != nullptr && settings.cite(key).origin == kCommandLine;
  };
  const bool trains = settings.flag("do_train") || (settings.given("dataset") != nullptr && adapters.empty());
  if (trains && subject.empty() && !on_command_line("adapters") && !on_command_line("adapter_name_or_path") &&
      !on_command_line("model_name_or_path")) {
    use_result_of_training(settings, job, problems);
  } else {
    settings.set_aside(kTrainingKeys);
  }

  if (!subject.empty() && holds_adapter(subject)) {
    adapters.insert(adapters.begin(), subject);
  } else if (!subject.empty() && !job.model.name_or_path.empty()) {
    settings.refuse("model_name_or_path", fmt::format("{} is given as the model too. Give one.", in_quotes(subject)));
  } else if (!subject.empty()) {
    job.model.name_or_path = subject;
  }
  if (!job.model.name_or_path.empty() && holds_adapter(job.model.name_or_path)) {
    adapters.insert(adapters.begin(), std::exchange(job.model.name_or_path, ""));
  }
  if (job.model.name_or_path.empty() && adapters.empty() && !settings.broken("adapter_name_or_path")) {
    settings.require("model_name_or_path", "Give a model's or an adapter's folder, or a Hugging Face id.");
  }
  job.tuning.method = adapters.empty() ? Method::kFull : Method::kLora;
}

// The two peers give some names of templates different meanings. The spelling of the other keys says whose is meant.
DataSettings read_template(Settings& settings) {
  const auto has = [&](std::string_view key) { return settings.given(key) != nullptr; };
  const auto spelled = [&](std::string_view key, std::string_view name) { return settings.cite(key).name == name; };
  const bool needs_swift = has("model_type") || has("use_chat_template");
  const bool like_swift = needs_swift || has("adapters") || has("new_special_tokens") ||
                          spelled("model_name_or_path", "model") || spelled("default_system", "system");
  DataSettings data{.cutoff_len = 0};
  if (!like_swift) {
    read_llamafactory_template(settings, data);
    return data;
  }
  settings.set_aside("add_tokens add_special_tokens");
  read_swift_template(settings, data);
  if (!needs_swift && data.template_name.empty()) data.rules = DataRules::kLlamaFactory;
  return data;
}

ResourceSettings read_limits(const Settings& settings) {
  ResourceSettings resources;
  if (const std::string device = settings.text("device"); !device.empty()) {
    resources.device = device == "cpu" ? DeviceKind::kCpu : DeviceKind::kCuda;
  }
  if (const auto sizes = settings.list("device_memory"); !sizes.empty()) {
    resources.device_memory = {parse_bytes(sizes.front()).value_or(Bytes{})};
  }
  for (const std::string& size : settings.list("host_memory")) resources.host_memory = parse_bytes(size);
  return resources;
}

std::optional<int64_t> integer_if_given(const Settings& settings, std::string_view key) {
  return settings.given(key) == nullptr ? std::nullopt : std::optional(settings.integer(key));
}

}  // namespace

const KeyTable& chat_keys() {
  static const KeyTable table = make_chat_keys();
  return table;
}

}  // namespace config

ChatJob load_chat_job(std::vector<std::string> arguments) {
  using namespace config;
  const std::string subject = take_subject(arguments);
  Problems problems;
  Settings settings(arguments, chat_keys(), problems);
  settings.report_unknown_keys(allows_extra_arguments());

  const char* context_key = settings.given("max_length") != nullptr ? "max_length" : "max_model_len";
  ChatJob chat{.job = {.trains = false},
               .dtype = read_dtype(settings),
               .context = integer_if_given(settings, context_key),
               .seed = integer_if_given(settings, "seed")};
  if (settings.given("enable_thinking") != nullptr) chat.enable_thinking = settings.flag("enable_thinking");
  chat.tools = settings.text("tools");
  if (const std::string_view text = trim(chat.tools); !text.empty() && text.front() != '[' && text.front() != '{') {
    chat.tools = read_decoded(settings.input_path("tools"), mib(1));
  }
  Job& job = chat.job;
  read_subject(settings, subject, job, problems);
  job.model.rope_scaling = read_scaling_of_training(settings);
  job.data = read_template(settings);
  job.data.images = read_llamafactory_images(settings);
  read_swift_images(settings, {}, job.data.images, problems);
  job.tuning.base_format = read_base_format(settings, /*is_swift=*/false);
  if (!job.tuning.base_format.packed()) job.tuning.base_format = read_base_format(settings, /*is_swift=*/true);
  job.resources = read_limits(settings);
  job.generation = read_generation(settings);
  problems.throw_if_any();

  settings.report_keys_without_effect();
  job.notes = std::move(problems.notes);
  job.warnings = std::move(problems.warnings);
  return chat;
}

std::string describe_chat_keys() {
  return describe(config::chat_keys()) +
         "Write a key in a YAML file, as key=value or as --key value. Given the file of a training job, chat takes "
         "its\nresult. Each line of input is a message; `clear` forgets the conversation and `exit` ends it.\n"
         "With tools, a line that starts with `/tool ` is the result of a call.\n"
         "With a model that reads images, a line `/image PATH` adds one to the next message.\n";
}

}  // namespace shardfit
