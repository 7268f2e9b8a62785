#include "output/embedding_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "data/encoding.h"
#include "hub/config_file.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;
using Ids = std::vector<int32_t>;

constexpr const char* kPlainTokenizer = "plain_tokenizer";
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
    return encoder.encode_for_embedding({.turns = {{std::string(text)}}, .ends_with_user = true}).ids;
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

void write_modules(const ModelSpec& spec, int64_t cutoff, const std::string& prompt, const Path& folder) {
  Json modules = Json::array();
  for (const auto& [path, type] :
       {std::pair{"", "Transformer"}, {"1_Pooling", "Pooling"}, {"2_Normalize", "Normalize"}}) {
    modules.push_back({{"idx", modules.size()},
                       {"name", std::to_string(modules.size())},
                       {"path", path},
                       {"type", fmt::format("sentence_transformers.models.{}", type)}});
  }
  write_json(folder / "modules.json", modules);

  Json pooling = {
      {"word_embedding_dimension", spec.hidden}, {"include_prompt", true}, {"pooling_mode_lasttoken", true}};
  for (const char* mode : {"cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"}) {
    pooling[fmt::format("pooling_mode_{}", mode)] = false;
  }
  write_json(folder / "1_Pooling/config.json", pooling);
  // Padding on the left would move the positions.
  write_json(folder / "sentence_bert_config.json",
             {{"max_seq_length", cutoff}, {"do_lower_case", false}, {"tokenizer_args", {{"padding_side", "right"}}}});
  write_json(folder / "config_sentence_transformers.json",
             {{"prompts", {{"query", prompt}, {"document", prompt}}},
              {"default_prompt_name", prompt.empty() ? Json() : Json("query")},
              {"similarity_fn_name", "cosine"}});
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

}  // namespace

void write_embedding_files(const SideFileSources& sources, const Tokenizer& tokenizer, const Path& folder) {
  const DataSettings& data = sources.job.data;
  const ModelSpec& spec = sources.model.spec;
  const RowEncoder encoder(data, tokenizer, facts_of(sources.job, spec), kLongestText);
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
  write_modules(spec, cutoff, as_it_is || built_in ? wrapping.value_or(Wrapping{}).prompt : "", folder);
  Json record = record_of(data, encoder.format().template_name, cutoff);
  record[kPlainTokenizer] = built_in;
  write_json(folder / kEmbeddingRecordFile, record);
}

bool holds_embedding_model(const Path& folder) { return read_record(folder).has_value(); }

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

Path plain_tokenizer_folder(const Path& folder) {
  std::error_code absent;
  if (!fs::exists(folder / kEmbeddingRecordFile, absent) || !fs::exists(folder / kPlainTokenizer, absent))
    return folder;
  return ConfigFile(folder / kEmbeddingRecordFile).flag(kPlainTokenizer, false) ? folder / kPlainTokenizer : folder;
}

}  // namespace shardfit
