#include "checkpoint/side_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "arch/stop_tokens.h"
#include "arch/wrapper.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/embedding_files.h"
#include "templates/chat_template.h"
#include "templates/image_limits.h"
#include "templates/jinja.h"
#include "tuning/rope_scaling.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = Path(environment("TMPDIR").value_or("/tmp")) / "shardfit-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) {
      throw RunError(fmt::format("{}: cannot make a temporary folder: {}. Set TMPDIR to a folder that can be written.",
                                 Path(name).parent_path().string(), system_error_text()));
    }
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

 private:
  Path path_;
};

Json object_or_empty(const Path& path) { return fs::exists(path) ? read_json_object(path) : Json::object(); }

void copy_if_there(const Path& file, const Path& into) {
  if (fs::is_regular_file(file)) write_file(into / file.filename(), read_file(file));
}

// A model or tokenizer that transformers does not know brings its own Python files.
void copy_code(const Path& from, const Path& into) {
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    if (entry.path().extension() == ".py") copy_if_there(entry.path(), into);
  }
}

// transformers scores the last token of a text that is not the pad token.
void describe_classifier(const SideFileSources& sources, Json& config) {
  for (Json& name : config["architectures"]) {
    const std::string text = name.is_string() ? name.get<std::string>() : "";
    name = text.substr(0, std::min(text.rfind("For"), text.rfind("LMHeadModel"))) + "ForSequenceClassification";
  }
  config["id2label"] = {{"0", "LABEL_0"}};
  config["label2id"] = {{"LABEL_0", 0}};
  config.erase("num_labels");
  if (sources.chat == nullptr) return;
  config["pad_token_id"] = sources.chat->pad_id;
  if (config.contains(kTextSection)) config[kTextSection]["pad_token_id"] = sources.chat->pad_id;  // This one is read.
}

// The config keeps the form it came in, so that the same versions of transformers read it.
void write_config(const SideFileSources& sources, const Path& into) {
  const DType compute = sources.job.compute;
  const char* dtype = compute == DType::kFloat32 ? "float32" : compute == DType::kBFloat16 ? "bfloat16" : "float16";
  Json config = read_json_object(sources.model_folder / "config.json");
  apply_rope_scaling(sources.job.model.rope_scaling, config);
  if (!config.contains("dtype")) config["torch_dtype"] = dtype;
  const ModelSpec& spec = sources.model.spec;
  const bool grown = spec.vocabulary != spec.stored_vocabulary;
  const auto update = [&](Json& keys) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (keys.contains(key)) keys[key] = dtype;
    }
    keys.erase("quantization_config");  // The weights are saved decoded.
    if (grown && keys.contains("vocab_size")) keys["vocab_size"] = spec.vocabulary;
    if (spec.head) keys["tie_word_embeddings"] = false;
  };
  update(config);
  Json& decoder = spec.wrapper_type.empty() || !config.contains(kTextSection) ? config : config[kTextSection];
  update(decoder);
  if (grown) decoder[spec.vocabulary_key] = spec.vocabulary;
  if (spec.score && spec.score->file.empty()) describe_classifier(sources, config);
  write_json(into / "config.json", config);
}

// Without these, servers refuse a model that reads images.
void copy_processor(const SideFileSources& sources, const Path& into) {
  for (const char* name : {"preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"}) {
    copy_if_there(sources.model_folder / name, into);
  }
  // A template in the processor's own file would hide the one that was trained.
  if (sources.chat == nullptr || sources.chat->jinja.empty()) return;
  Json processor = object_or_empty(into / "processor_config.json");
  if (processor.erase("chat_template") > 0) write_json(into / "processor_config.json", processor);
}

// Generation stops where the training rows did, and still wherever the base model stopped.
void write_generation_config(const SideFileSources& sources, const Path& into) {
  constexpr const char* kName = "generation_config.json";
  copy_if_there(sources.model_folder / kName, into);
  copy_if_there(sources.tokenizer_folder / kName, into);
  if (sources.chat == nullptr) return;

  Json generation = object_or_empty(into / kName);
  Json stops = sources.chat->stop_ids;
  for (const Json& id : generation.value("eos_token_id", Json(read_config_stop_ids(sources.model_folder)))) {
    if (std::find(stops.begin(), stops.end(), id) == stops.end()) stops.push_back(id);
  }
  generation["eos_token_id"] = stops;
  generation["pad_token_id"] = sources.chat->pad_id;
  generation.erase("_from_model_config");  // It would let config.json overrule these.
  write_json(into / kName, generation);
}

// Under a named LLaMA-Factory template, the white space after a stop token is trained on, even where the tokenizer
// would swallow it (Phi-3's does). The saved one must then keep it too.
void keep_space_after_stops(const Tokenizer& tokenizer, const ChatFormat& chat, Json& settings, const Path& into) {
  const auto keep = [&](Json& token) {
    if (!token.is_object() || token.value("rstrip", Json()) != true || !token["content"].is_string()) return false;
    const std::string text = token["content"];
    const auto id = tokenizer.id_of(text);
    if (!id || text == tokenizer.special_tokens().eos || std::ranges::count(chat.stop_ids, *id) == 0) return false;
    token["rstrip"] = false;
    return true;
  };
  if (settings.contains("added_tokens_decoder")) {
    for (Json& token : settings["added_tokens_decoder"]) keep(token);
  }
  const Path file = into / "tokenizer.json";
  if (!fs::exists(file)) return;
  nlohmann::json whole = nlohmann::json::parse(read_file(file));  // The tokenizer has read it, so it is well formed.
  bool changed = false;
  for (nlohmann::json& token : whole["added_tokens"]) {
    if (Json copy = token; !keep(copy)) continue;
    token["rstrip"] = false;
    changed = true;
  }
  if (changed) write_file(file, whole.dump());
}

// Those that tokenizer_config.json holds go with that file. transformers would print a byte-order mark, or fail on it.
void keep_own_templates(const Tokenizer& tokenizer, const Path& from, const Path& into) {
  for (const auto& [name, text] : tokenizer.chat_templates()) {
    const Path file =
        name == "default" ? "chat_template.jinja" : "additional_chat_templates" / Path(name + ".jinja").filename();
    if (is_file(from / file)) write_file(into / file, text);
  }
}

// For `shardfit chat`. Pretraining leaves the record of the last chats as it is.
void record_prompt_settings(const DataSettings& data, const ChatFormat& chat, Json& settings) {
  if (!chat.jinja.empty()) settings.erase(kPromptRecordKey);
  if (!chat.template_name.empty() || !data.traits().has_answers) return;
  Json& record = settings[kPromptRecordKey] = {{"enable_thinking", data.enable_thinking}};
  if (data.default_system) record["system"] = *data.default_system;
}

void write_tokenizer(const SideFileSources& sources, const Tokenizer& tokenizer, const Path& into) {
  const Path& from = sources.tokenizer_folder;
  tokenizer.save(into);
  if (sources.chat == nullptr || sources.chat->jinja.empty()) keep_own_templates(tokenizer, from, into);
  Json settings = object_or_empty(from / "tokenizer_config.json");
  Json roles = object_or_empty(from / "special_tokens_map.json");

  constexpr const char* kAdded = "added_tokens_decoder";
  for (const NewToken& token : tokenizer.new_tokens()) {
    if (!settings.contains(kAdded) || !settings[kAdded].is_object()) break;
    settings[kAdded][std::to_string(token.id)] = {{"content", token.text},        {"lstrip", false},
                                                  {"normalized", !token.special}, {"rstrip", false},
                                                  {"single_word", false},         {"special", token.special}};
  }
  if (const ChatFormat* chat = sources.chat) {
    // A tokenizer class that comes with the model may have fixed roles, and fail if it is given any.
    const SpecialTokens& own = tokenizer.special_tokens();
    const bool fixed = settings.contains("auto_map");
    const auto set_role = [&](const char* role, const std::string& token, const std::string& own_token) {
      if (!token.empty() && !(fixed && token == own_token)) settings[role] = roles[role] = token;
    };
    set_role("eos_token", chat->special_tokens.eos, own.eos);
    set_role("pad_token", chat->special_tokens.pad, own.pad);
    const DataSettings& data = sources.job.data;
    if (data.rules.keeps_space_after_stops && !data.template_name.empty()) {
      keep_space_after_stops(tokenizer, *chat, settings, into);
    }
    record_prompt_settings(data, *chat, settings);
    if (sources.model.spec.reads_images && !data.datasets.empty()) {  // `export` keeps the adapter's record.
      settings[kImageLimitsKey] = record_of_image_limits(data);
    }
    if (!chat->jinja.empty()) {  // Older readers look for it in the first of these files, newer ones in the second.
      settings["chat_template"] = chat->jinja;
      write_file(into / "chat_template.jinja", chat->jinja);
    }
  }
  write_json(into / "tokenizer_config.json", settings);
  write_json(into / "special_tokens_map.json", roles);
}

// As PEFT will look for it, from any working directory.
std::string base_model_name(const SideFileSources& sources) {
  const std::string& name = sources.job.model.name_or_path;
  if (fs::is_directory(name)) return fs::absolute(name).lexically_normal();
  constexpr std::string_view kScheme = "hf://";
  return name.starts_with(kScheme) ? name.substr(kScheme.size()) : name;
}

void write_all(const SideFileSources& sources, const Path& into) {
  const TunedModel& model = sources.model;
  if (model.tuning.adapters.empty()) {
    write_config(sources, into);
  } else {
    LoraConfig lora = model.lora;
    lora.base_model = base_model_name(sources);
    lora.revision = sources.job.model.revision;
    write_lora_config(into, lora, model.spec, model.tuning);
    record_rope_scaling(sources.job.model.rope_scaling, into);
  }
  const std::optional<ScoreHead>& score = model.spec.score;
  if (model.spec.has_output || (score && !score->file.empty())) write_generation_config(sources, into);
  copy_code(sources.model_folder, into);
  if (sources.tokenizer == nullptr) return;
  write_tokenizer(sources, *sources.tokenizer, into);
  copy_if_there(sources.model_folder / kSystemPromptFile, into);
  // It would hide a template that was trained in its place.
  if (!fs::exists(into / "chat_template.jinja")) copy_if_there(sources.tokenizer_folder / "chat_template.json", into);
  if (!model.spec.wrapper_type.empty()) copy_processor(sources, into);
  if (!model.spec.has_output && !score) write_embedding_files(sources, *sources.tokenizer, into);
}

}  // namespace

ModelFacts facts_of(const Job& job, const ModelSpec& spec, const Path& model_folder) {
  return {.vocabulary = spec.vocabulary,
          .model_type = spec.model_type,
          .name = job.model.name_or_path,
          .max_positions = spec.max_positions,
          .position_limit = spec.position_limit,
          .folder = model_folder,
          .images = spec.images,
          .no_images = spec.no_images,
          .wrapper_type = spec.wrapper_type};
}

std::vector<SideFile> make_side_files(const SideFileSources& sources) {
  const TemporaryFolder folder;
  std::vector<SideFile> files;
  try {
    write_all(sources, folder.path());
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder.path())) {
      if (entry.is_directory()) continue;
      files.push_back({entry.path().lexically_relative(folder.path()),
                       std::make_shared<const File>(File::open_for_reading(entry.path()))});
    }
  } catch (const fs::filesystem_error& error) {
    throw RunError(fmt::format("{}: cannot be copied for the result: {}. Check its permissions.",
                               error.path1().string(), error.code().message()));
  }
  return files;
}

}  // namespace shardfit
