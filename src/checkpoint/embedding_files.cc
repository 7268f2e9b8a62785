#include "checkpoint/embedding_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "arch/sentence_model.h"
#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "templates/encoding.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<int32_t>;

constexpr const char* kPlainTokenizer = "plain_tokenizer";
constexpr const char* kPromptsFile = "config_sentence_transformers.json";
constexpr const char* kTemplatePrompt = "template_prompt";  // In the record: what the template adds to each prompt.
constexpr int64_t kLongestText = 1 << 30;

// They differ at both ends.
constexpr std::array<std::string_view, 2> kProbes = {"what is a shard", "Every rank holds 1"};

// A text is encoded as `leading`, then the ids of `prompt` and the text together, then `trailing`.
struct Wrapping {
  Ids leading;
  std::string prompt;
  Ids trailing;

  Ids apply(const Tokenizer& tokenizer, std::string_view text) const {
    Ids ids = leading;
    tokenizer.encode(prompt + std::string(text), ids);
    ids.insert(ids.end(), trailing.begin(), trailing.end());
    return ids;
  }
};

// Ids alone will do unless the template's last character and the text's first make one token, as a space and a word do.
std::optional<Wrapping> find_wrapping(const RowEncoder& encoder, const Tokenizer& tokenizer) {
  const auto encode = [&encoder](std::string_view text) {
    return encoder.encode_for_embedding({.messages = {user_message(std::string(text))}}).ids;
  };
  const Ids first = encode(kProbes[0]);
  const Ids second = encode(kProbes[1]);
  const auto works = [&](const Wrapping& wrapping) {
    return wrapping.apply(tokenizer, kProbes[0]) == first && wrapping.apply(tokenizer, kProbes[1]) == second;
  };
  const auto text_end = std::mismatch(first.rbegin(), first.rend(), second.rbegin(), second.rend()).first.base();
  const Ids trailing(text_end, first.end());
  const std::string opening = tokenizer.decode(std::span(first.begin(), text_end));
  Wrapping by_prompt{{}, opening.substr(0, opening.rfind(kProbes[0])), trailing};
  Wrapping by_ids{{first.begin(), std::ranges::mismatch(first, second).in1}, "", trailing};
  if (!by_prompt.prompt.ends_with(' ') && works(by_ids)) return by_ids;
  if (works(by_prompt)) return by_prompt;
  return works(by_ids) ? std::optional(by_ids) : std::nullopt;
}

Json post_processor(const Wrapping& wrapping, const Tokenizer& tokenizer) {
  const auto piece = [](const char* kind, const char* id) { return Json{{kind, {{"id", id}, {"type_id", 0}}}}; };
  const auto group = [&tokenizer](const char* name, const Ids& ids) {
    Json tokens = Json::array();
    for (const int32_t id : ids) tokens.push_back(tokenizer.token_of(id).value_or(""));
    return Json{{"id", name}, {"ids", ids}, {"tokens", tokens}};
  };
  const Json open = piece("SpecialToken", "leading");
  const Json close = piece("SpecialToken", "trailing");
  return {{"type", "TemplateProcessing"},
          {"single", Json::array({open, piece("Sequence", "A"), close})},
          {"pair", Json::array({open, piece("Sequence", "A"), piece("Sequence", "B"), close})},
          {"special_tokens",
           {{"leading", group("leading", wrapping.leading)}, {"trailing", group("trailing", wrapping.trailing)}}}};
}

// Keeps the tokenizer as it was in a folder of its own, for rows that have their own system text, and for more
// training.
void build_template_in(const Wrapping& wrapping, const Tokenizer& tokenizer, const Path& folder) {
  fs::create_directory(folder / kPlainTokenizer);
  tokenizer.save(folder / kPlainTokenizer);
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}) {
    if (fs::exists(folder / name)) fs::copy_file(folder / name, folder / kPlainTokenizer / name);
  }
  nlohmann::json document = nlohmann::json::parse(read_file(folder / "tokenizer.json"));
  document["post_processor"] = post_processor(wrapping, tokenizer);
  write_file(folder / "tokenizer.json", document.dump());

  // Llama's and Gemma's classes would put their own post-processor back.
  Json settings = read_json_object(folder / "tokenizer_config.json");
  settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  settings["model_input_names"] = Json::array({"input_ids", "attention_mask"});
  for (const char* key : {"add_bos_token", "add_eos_token", "auto_map"}) settings.erase(key);
  write_json(folder / "tokenizer_config.json", settings);
}

// Those of the folder's model, without the part that stands for a template.
Prompts own_prompts(const Path& folder) {
  if (!is_there(folder / kPromptsFile)) return {};
  Prompts prompts = read_prompts(ConfigFile(folder / kPromptsFile));
  if (!is_there(folder / kEmbeddingRecordFile)) return prompts;
  const ConfigFile record(folder / kEmbeddingRecordFile);
  if (!record.has(kTemplatePrompt)) return {};  // Saved by a release that kept nothing else there.
  const std::string opening = record.text(kTemplatePrompt, "");
  for (auto& [name, text] : prompts.by_name) {
    if (text.starts_with(opening)) text.erase(0, opening.size());
  }
  return prompts;
}

// The model's prompts, each after `opening`. The default is the one that the job's texts had.
Json prompt_settings(const SideFileSources& sources, const std::string& opening) {
  const DataSettings& data = sources.job.data;
  std::map<std::string, std::string> prompts = own_prompts(sources.model_folder).by_name;
  for (const char* name : {"query", "document"}) prompts.try_emplace(name);
  std::string chosen = data.prompt_name;
  if (chosen.empty() && !opening.empty()) chosen = prompts["query"].empty() ? "query" : "template";
  if (!chosen.empty()) prompts[chosen] = data.text_prompt;
  for (auto& [name, text] : prompts) text.insert(0, opening);
  return {{"prompts", prompts}, {"default_prompt_name", chosen.empty() ? Json() : Json(chosen)}};
}

void write_modules(const SideFileSources& sources, int64_t cutoff, const std::string& opening, const Path& folder) {
  const EmbeddingSettings& embedding = sources.job.embedding;
  Json modules = Json::array();
  const auto add = [&modules](const char* path, const char* type) {
    modules.push_back({{"idx", modules.size()},
                       {"name", std::to_string(modules.size())},
                       {"path", path},
                       {"type", fmt::format("sentence_transformers.models.{}", type)}});
  };
  add("", "Transformer");
  add("1_Pooling", "Pooling");
  if (embedding.unit_vectors) add("2_Normalize", "Normalize");
  write_json(folder / "modules.json", modules);

  Json pooling = {{"word_embedding_dimension", sources.model.spec.hidden},
                  {"include_prompt", true},
                  {"pooling_mode_lasttoken", true}};
  for (const char* mode : {"cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"}) {
    pooling[fmt::format("pooling_mode_{}", mode)] = false;
  }
  write_json(folder / "1_Pooling/config.json", pooling);
  // Padding on the left would move the positions.
  write_json(folder / "sentence_bert_config.json",
             {{"max_seq_length", cutoff}, {"do_lower_case", false}, {"tokenizer_args", {{"padding_side", "right"}}}});
  Json settings = prompt_settings(sources, opening);
  settings["similarity_fn_name"] = "cosine";
  if (embedding.vector_width > 0) settings["truncate_dim"] = embedding.vector_width;
  write_json(folder / kPromptsFile, settings);
}

// In the keys of ms-swift's args.json, so that one reader serves for both.
Json record_of(const DataSettings& data, const std::string& template_name, int64_t cutoff) {
  Json record = {{"task_type", "embedding"},
                 {"template", data.custom_template ? "" : template_name},
                 {"use_chat_template", data.use_chat_template},
                 {"system", data.default_system ? Json(*data.default_system) : Json()},
                 {"enable_thinking", data.enable_thinking},
                 {"max_length", cutoff}};
  if (const std::optional<CustomTemplate>& own = data.custom_template) {
    record["own_template"] = {{"system", own->system},
                              {"user", own->user},
                              {"assistant", own->assistant},
                              {"prefix", own->prefix},
                              {"stop", own->stop}};
  }
  return record;
}

std::optional<ConfigFile> read_record(const Path& folder) {
  for (const char* name : {kEmbeddingRecordFile, "args.json"}) {
    if (std::error_code absent; !fs::exists(folder / name, absent)) continue;
    ConfigFile record(folder / name);
    if (record.text("task_type", "") == "embedding") return record;
  }
  return std::nullopt;
}

// Fills in what `settings` leave open.
void apply_embedding_record(const Path& folder, DataSettings& settings) {
  const std::optional<ConfigFile> record = read_record(folder);
  if (!record) return;
  if (settings.template_name.empty() && !settings.custom_template) {
    settings.template_name = record->text("template", "");
    if (const std::optional<ConfigFile> own = record->section("own_template")) {
      settings.custom_template = {own->text("system", ""), own->text("user", ""), own->text("assistant", ""),
                                  own->text("prefix", ""), own->text("stop", "")};
    }
    settings.use_chat_template &= record->flag("use_chat_template", true);
    settings.enable_thinking &= record->flag("enable_thinking", true);
  }
  if (!settings.default_system && record->has("system")) settings.default_system = record->text("system", "");
  if (settings.cutoff_len == 0) settings.cutoff_len = record->integer("max_length", 0, kLongestText, 0);
}

void choose_prompt(const Path& folder, DataSettings& data) {
  const Prompts prompts = own_prompts(folder);
  if (data.prompt_name.empty()) data.prompt_name = prompts.default_name;
  if (data.prompt_name.empty()) return;
  const auto found = prompts.by_name.find(data.prompt_name);
  if (found != prompts.by_name.end()) {
    data.text_prompt = found->second;
    return;
  }
  std::vector<std::string> names;
  names.reserve(prompts.by_name.size());
  for (const auto& [name, text] : prompts.by_name) names.push_back(in_quotes(name));
  throw UserError(fmt::format(
      "{}: the model has no prompt named {}. {}", (folder / kPromptsFile).string(), in_quotes(data.prompt_name),
      names.empty() ? "Leave prompt_name out." : "Choose one of " + first_few(names, 10) + "."));
}

// sentence-transformers uses no chat template, even where the tokenizer has kept one from its language model.
void encode_as(const SentenceModel& model, Job& job) {
  DataSettings& data = job.data;
  if (data.cutoff_len == 0) data.cutoff_len = model.max_tokens;
  if (!data.template_name.empty() || data.custom_template || !data.use_chat_template) return;
  if (!model.needs_template.empty()) throw UserError(model.needs_template);
  data.use_chat_template = false;
  job.notes.emplace_back("The model has a modules.json, so texts get no chat template unless the job names one.");
}

}  // namespace

void write_embedding_files(const SideFileSources& sources, const Tokenizer& tokenizer, const Path& folder) {
  DataSettings data = sources.job.data;
  data.text_prompt.clear();  // sentence-transformers adds that itself.
  const ModelSpec& spec = sources.model.spec;
  const RowEncoder encoder(data, tokenizer, facts_of(sources.job, spec, sources.model_folder), kLongestText);
  const std::optional<Wrapping> wrapping = find_wrapping(encoder, tokenizer);
  const Framing& own = tokenizer.framing();
  const bool as_it_is = wrapping && wrapping->leading == own.leading && wrapping->trailing == own.trailing;
  const bool built_in = wrapping && !as_it_is && fs::exists(folder / "tokenizer.json");
  if (built_in) build_template_in(*wrapping, tokenizer, folder);
  if (!as_it_is && !built_in) {
    log_warning(
        "this tokenizer cannot be made to add the template, so sentence-transformers will not give the trained "
        "vectors. Use `shardfit embed`, or train with --use_chat_template false.");
  }

  int64_t cutoff = data.cutoff_len > 0 ? data.cutoff_len : spec.max_positions;
  if (spec.position_limit > 0) cutoff = std::min(cutoff, spec.position_limit);
  const std::string opening = as_it_is || built_in ? wrapping.value_or(Wrapping{}).prompt : "";
  write_modules(sources, cutoff, opening, folder);
  Json record = record_of(data, encoder.format().template_name, cutoff);
  record[kPlainTokenizer] = built_in;
  record[kTemplatePrompt] = opening;
  write_json(folder / kEmbeddingRecordFile, record);
}

bool holds_embedding_model(const Path& folder) { return read_record(folder).has_value(); }

void adopt_embedding_model(const Path& folder, const std::vector<Path>& adapters, Job& job) {
  std::vector<Path> newest_first(adapters.rbegin(), adapters.rend());
  newest_first.push_back(folder);
  const auto recorded = std::ranges::find_if(newest_first, holds_embedding_model);
  if (recorded != newest_first.end()) apply_embedding_record(*recorded, job.data);
  for (const Path& source : newest_first) {
    const std::optional<SentenceModel> model = read_sentence_model(source);
    if (!model) continue;
    if (recorded == newest_first.end()) encode_as(*model, job);
    job.embedding.unit_vectors = model->normalizes;
    job.embedding.vector_width = model->width;
    return choose_prompt(source, job.data);
  }
  choose_prompt(folder, job.data);
}

Path plain_tokenizer_folder(const Path& folder) {
  std::error_code absent;
  if (!fs::exists(folder / kEmbeddingRecordFile, absent) || !fs::exists(folder / kPlainTokenizer, absent))
    return folder;
  return ConfigFile(folder / kEmbeddingRecordFile).flag(kPlainTokenizer, false) ? folder / kPlainTokenizer : folder;
}

}  // namespace shardfit
