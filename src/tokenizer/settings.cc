#include "tokenizer/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "tokenizer/vocabulary.h"

namespace shardfit {
namespace {

class SettingsFile {
 public:
  explicit SettingsFile(Path path)
      : path_(std::move(path)), values_(is_there(path_) ? read_json_object(path_) : Json::object()) {}

  bool has(const char* key) const { return values_.contains(key); }

  std::string text(const char* key) const {
    return has(key) && values_[key].is_string() ? values_[key].get<std::string>() : "";
  }

  std::optional<bool> flag(const char* key) const {
    if (!has(key) || values_[key].is_null()) return std::nullopt;
    if (!values_[key].is_boolean()) refuse(key, "true or false");
    return values_[key].get<bool>();
  }

  std::optional<int32_t> count(const char* key) const {
    return has(key) ? std::optional(id_from(key, values_[key])) : std::nullopt;
  }

  // No value if the file is silent; empty content if it says that there is no such token.
  std::optional<AddedToken> role(const char* key) const {
    if (!has(key)) return std::nullopt;
    return values_[key].is_null() ? AddedToken{} : token_from(key, values_[key], /*special=*/true);
  }

  std::vector<AddedToken> roles(const char* key) const {
    std::vector<AddedToken> tokens;
    if (!has(key) || values_[key].is_null()) return tokens;
    if (!values_[key].is_array()) refuse(key, "a list");
    for (const Json& value : values_[key]) tokens.push_back(token_from(key, value, /*special=*/true));
    return tokens;
  }

  // From {"id": token}.
  std::vector<AddedToken> tokens_by_id(const char* key) const {
    if (!values_[key].is_object()) refuse(key, "an object");
    std::vector<AddedToken> tokens;
    for (const auto& [id, value] : values_[key].items()) {
      const std::string place = fmt::format("{}[{}]", key, in_quotes(id));
      tokens.push_back(token_from(place, value, /*special=*/false));
      tokens.back().id = id_from("the key of " + place, parse_integer(id).value_or(-1));
    }
    return tokens;
  }

  // From a file of {"token": id}.
  std::vector<AddedToken> ids_by_token() const {
    std::vector<AddedToken> tokens;
    for (const auto& [content, id] : values_.items()) {
      tokens.push_back(token_from(in_quotes(content), content, /*special=*/false));
      tokens.back().id = id_from("the id of " + in_quotes(content), id);
    }
    return tokens;
  }

  // Of several named templates, the default one.
  std::string chat_template() const {
    constexpr const char* kKey = "chat_template";
    if (!has(kKey) || values_[kKey].is_null()) return "";
    const Json& value = values_[kKey];
    if (value.is_string()) return value.get<std::string>();
    constexpr const char* kForms = R"(a string, or a list of objects with a "name" and a "template")";
    if (!value.is_array()) refuse(kKey, kForms);
    for (const Json& entry : value) {
      if (!entry.contains("name") || !entry.contains("template") || !entry["template"].is_string())
        refuse(kKey, kForms);
      if (entry["name"] == "default") return entry["template"].get<std::string>();
    }
    return "";
  }

 private:
  int32_t id_from(std::string_view place, const Json& value) const {
    if (!value.is_number_integer() || value.get<int64_t>() < 0 || value.get<int64_t>() >= kTokenIdLimit) {
      refuse(place, fmt::format("a whole number from 0 to {}", with_commas(kTokenIdLimit - 1)));
    }
    return value.get<int32_t>();
  }

  AddedToken token_from(std::string_view place, const Json& value, bool special) const {
    const Json& content = value.contains("content") ? value["content"] : value;
    if (!content.is_string()) refuse(place, R"(a string, or an object with a string as its "content")");
    const auto option = [&value](const char* key, bool otherwise) {
      return value.contains(key) && value[key].is_boolean() ? value[key].get<bool>() : otherwise;
    };
    special |= option("special", false);
    AddedToken token{.content = content.get<std::string>(),
                     .special = special,
                     .normalized = option("normalized", !special),
                     .lstrip = option("lstrip", false),
                     .rstrip = option("rstrip", false),
                     .single_word = option("single_word", false)};
    if (token.content.size() > kMaxAddedTokenBytes)
      refuse(place, fmt::format("at most {} bytes long", kMaxAddedTokenBytes));
    return token;
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view forms) const {
    throw UserError(fmt::format("{}: {} must be {}. Correct it.", path_.string(), key, forms));
  }

  Path path_;
  Json values_;
};

// As AutoTokenizer chooses: by name, or else by the model's type.
TokenizerClass class_of(const SettingsFile& config, const Path& model_folder) {
  using enum TokenizerClass;
  static const std::map<std::string, TokenizerClass> classes = {
      {"LlamaTokenizer", kLlama}, {"GemmaTokenizer", kGemma},     {"GPT2Tokenizer", kGpt2},
      {"Qwen2Tokenizer", kQwen2}, {"ChatGLMTokenizer", kChatGlm}, {"ChatGLM4Tokenizer", kChatGlm}};
  static const std::map<std::string, TokenizerClass> types = {
      {"llama", kLlama},  {"mistral", kLlama}, {"phi3", kLlama},        {"gemma", kGemma},
      {"gemma2", kGemma}, {"gemma3", kGemma},  {"gemma3_text", kGemma}, {"gpt2", kGpt2},
      {"qwen2", kQwen2},  {"qwen3", kQwen2},   {"chatglm", kChatGlm}};
  std::string name = config.text("tokenizer_class");
  if (name.empty()) {
    const auto found = types.find(SettingsFile(model_folder / "config.json").text("model_type"));
    return found == types.end() ? kUnnamed : found->second;
  }
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  const auto found = classes.find(name);
  return found == classes.end() ? kOther : found->second;
}

}  // namespace

TokenizerSettings read_tokenizer_settings(const Path& model_folder) {
  const SettingsFile config(model_folder / "tokenizer_config.json");
  const SettingsFile map(model_folder / "special_tokens_map.json");
  const Path jinja = model_folder / "chat_template.jinja";
  TokenizerSettings settings{.kind = class_of(config, model_folder),
                             .chat_template = is_there(jinja) ? read_file(jinja, mib(16)) : config.chat_template(),
                             .add_bos_token = config.flag("add_bos_token"),
                             .add_eos_token = config.flag("add_eos_token"),
                             .add_prefix_space = config.flag("add_prefix_space"),
                             .legacy = config.flag("legacy").value_or(true),
                             .image_tokens = config.count("num_image_tokens")};
  if (config.flag("do_lower_case").value_or(false)) settings.lossy_option = "do_lower_case";
  if (config.flag("remove_space").value_or(false)) settings.lossy_option = "remove_space";

  // As in transformers, the other files override only a config of the old kind, which lists no added tokens.
  const bool config_wins = settings.listed_in_config = config.has("added_tokens_decoder");
  for (const char* key : kRoleKeys) {
    std::optional<AddedToken> token = (config_wins ? config : map).role(key);
    if (!token) token = (config_wins ? map : config).role(key);
    if (token) settings.roles[key] = *std::move(token);
  }
  settings.other_special_tokens = config.roles("additional_special_tokens");
  if (config_wins) {
    settings.listed_tokens = config.tokens_by_id("added_tokens_decoder");
  } else {
    std::ranges::move(map.roles("additional_special_tokens"), std::back_inserter(settings.other_special_tokens));
    settings.listed_tokens = SettingsFile(model_folder / "added_tokens.json").ids_by_token();
    for (AddedToken& token : settings.listed_tokens) {
      const auto same = [&token](const AddedToken& other) { return other.content == token.content; };
      token.special = std::ranges::any_of(settings.other_special_tokens, same) ||
                      std::ranges::any_of(settings.roles, [&same](const auto& role) { return same(role.second); });
      token.normalized = !token.special;
    }
  }
  std::ranges::stable_sort(settings.listed_tokens, {}, &AddedToken::id);
  return settings;
}

}  // namespace shardfit
