#include "tokenizer/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "tokenizer/vocabulary.h"

namespace shardfit {
namespace {

constexpr const char* kConfigName = "tokenizer_config.json";
constexpr const char* kMapName = "special_tokens_map.json";
constexpr const char* kAddedName = "added_tokens.json";
constexpr const char* kProcessorTemplateName = "chat_template.json";  // Some models that read images have no other.
constexpr const char* kExtraKey = "extra_special_tokens";             // A list, or an object of named tokens.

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

  // The special tokens that have no name. Version 4 of transformers lists them under one key, and 5 under another.
  std::vector<AddedToken> unnamed_tokens() const {
    const bool extra = has(kExtraKey) && values_[kExtraKey].is_array() && !values_[kExtraKey].empty();
    const char* key = extra ? kExtraKey : "additional_special_tokens";
    std::vector<AddedToken> tokens;
    if (!has(key) || values_[key].is_null()) return tokens;
    if (!values_[key].is_array()) refuse(key, "a list");
    for (const Json& value : values_[key]) tokens.push_back(token_from(key, value, /*special=*/true));
    return tokens;
  }

  // Those that have a name, but none of kRoleKeys.
  std::vector<std::pair<std::string, AddedToken>> own_roles() const {
    std::vector<std::pair<std::string, AddedToken>> roles;
    for (const auto& [key, value] : values_.items()) {
      const bool is_token = key.ends_with("_token") && (value.is_string() || value.contains("content"));
      if (is_token && std::ranges::find(kRoleKeys, key) == kRoleKeys.end()) {
        roles.emplace_back(key, token_from(key, value, /*special=*/true));
      }
    }
    for (const char* group : {kExtraKey, "model_specific_special_tokens"}) {
      if (!has(group) || !values_[group].is_object()) continue;
      for (const auto& [key, value] : values_[group].items()) {
        roles.emplace_back(key, token_from(group, value, /*special=*/true));
      }
    }
    return roles;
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

  std::map<std::string, std::string> chat_templates() const {
    constexpr const char* kKey = "chat_template";
    std::map<std::string, std::string> templates;
    if (!has(kKey) || values_[kKey].is_null()) return templates;
    const Json& value = values_[kKey];
    if (value.is_string()) return {{kDefaultTemplate, value.get<std::string>()}};
    const auto add = [&](const Json& name, const Json& text) {
      if (!name.is_string() || !text.is_string()) {
        refuse(kKey, R"(a string, or a list of objects with a "name" and a "template")");
      }
      templates[name.get<std::string>()] = text.get<std::string>();
    };
    for (const auto& [key, entry] : value.items()) {
      if (value.is_object()) {
        add(key, entry);
      } else {
        add(entry.contains("name") ? entry["name"] : Json(), entry.contains("template") ? entry["template"] : Json());
      }
    }
    return templates;
  }

  // These make a special token in a text ordinary text, while shardfit always gives it its id.
  void refuse_escaping() const {
    for (const char* key : {"split_special_tokens", "sanitize_control_tokens"}) {
      if (!flag(key).value_or(false)) continue;
      throw UserError(fmt::format(
          "{}: {} is not supported. Set it to false, and check that no row spells out a special token by accident.",
          path_.string(), key));
    }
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
      {"LlamaTokenizer", kLlama},     {"GemmaTokenizer", kGemma},    {"GPT2Tokenizer", kGpt2},
      {"Qwen2Tokenizer", kQwen2},     {"Qwen3_5Tokenizer", kQwen35}, {"ChatGLMTokenizer", kChatGlm},
      {"ChatGLM4Tokenizer", kChatGlm}};
  static const std::map<std::string, TokenizerClass> types = {
      {"llama", kLlama},     {"mistral", kLlama},     {"phi3", kLlama},    {"gemma", kGemma},    {"gemma2", kGemma},
      {"gemma3", kGemma},    {"gemma3_text", kGemma}, {"gpt2", kGpt2},     {"qwen2", kQwen2},    {"qwen3", kQwen2},
      {"qwen2_moe", kQwen2}, {"qwen3_moe", kQwen2},   {"mixtral", kLlama}, {"chatglm", kChatGlm}};
  const SettingsFile model(model_folder / "config.json");
  if (model.text("model_type").starts_with("qwen3_5")) return kQwen35;  // Its published files name Qwen2's class.
  std::string name = config.text("tokenizer_class");
  if (name.empty()) {
    name = model.text("tokenizer_class");
    const auto found = types.find(model.text("model_type"));
    if (name.empty()) return found == types.end() ? kUnnamed : found->second;
  }
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  const auto found = classes.find(name);
  return found == classes.end() ? kOther : found->second;
}

// The name of each template's file within the folder, by the name of the template.
std::map<std::string, std::string> template_files(const Path& model_folder) {
  std::map<std::string, std::string> files;
  if (const char* name = "chat_template.jinja"; is_there(model_folder / name)) files[kDefaultTemplate] = name;
  const Path others = "additional_chat_templates";
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(model_folder / others, absent)) {
    const Path name = entry.path().filename();
    if (name.extension() == ".jinja") files[name.stem().string()] = (others / name).string();
  }
  return files;
}

// added_tokens.json has no flags: a token is special if the other files say so.
void mark_special_tokens(TokenizerSettings& settings) {
  std::set<std::string_view> special;
  for (const AddedToken& token : settings.other_special_tokens) special.insert(token.content);
  for (const auto& [key, token] : settings.roles) special.insert(token.content);
  for (AddedToken& token : settings.listed_tokens) {
    token.special = special.contains(token.content);
    token.normalized = !token.special;
  }
}

}  // namespace

std::vector<std::string> settings_files(const Path& model_folder) {
  std::vector<std::string> names = {kConfigName, kMapName, kAddedName, kProcessorTemplateName};
  std::erase_if(names, [&model_folder](const std::string& name) { return !is_there(model_folder / name); });
  for (const auto& [name, file] : template_files(model_folder)) names.push_back(file);
  return names;
}

TokenizerSettings read_tokenizer_settings(const Path& model_folder) {
  const SettingsFile config(model_folder / kConfigName);
  config.refuse_escaping();
  TokenizerSettings settings{.kind = class_of(config, model_folder),
                             .other_special_tokens = config.unnamed_tokens(),
                             .listed_in_config = config.has("added_tokens_decoder"),
                             .add_bos_token = config.flag("add_bos_token"),
                             .add_eos_token = config.flag("add_eos_token"),
                             .add_prefix_space = config.flag("add_prefix_space"),
                             .legacy = config.flag("legacy").value_or(false),
                             .image_tokens = config.count("num_image_tokens")};
  if (config.flag("do_lower_case").value_or(false)) settings.lossy_option = "do_lower_case";
  if (config.flag("remove_space").value_or(false)) settings.lossy_option = "remove_space";
  for (const auto& [name, file] : template_files(model_folder)) {
    settings.chat_templates[name] = read_decoded(model_folder / file, mib(16));
  }
  if (settings.chat_templates.empty()) settings.chat_templates = config.chat_templates();
  if (settings.chat_templates.empty()) {
    settings.chat_templates = SettingsFile(model_folder / kProcessorTemplateName).chat_templates();
  }

  const auto read_roles = [&settings](const SettingsFile& file) {
    for (const char* key : kRoleKeys) {
      if (std::optional<AddedToken> token = file.role(key)) settings.roles[key] = *std::move(token);
    }
    // ChatGLM's own class has its own uses for such keys.
    if (settings.kind != TokenizerClass::kChatGlm) {
      std::ranges::move(file.own_roles(), std::back_inserter(settings.own_roles));
    }
  };
  read_roles(config);
  if (settings.listed_in_config) {
    settings.listed_tokens = config.tokens_by_id("added_tokens_decoder");
  } else {  // Only then does transformers read the other two files, and they win.
    const SettingsFile map(model_folder / kMapName);
    read_roles(map);
    std::ranges::move(map.unnamed_tokens(), std::back_inserter(settings.other_special_tokens));
    settings.listed_tokens = SettingsFile(model_folder / kAddedName).ids_by_token();
    mark_special_tokens(settings);
  }
  std::ranges::stable_sort(settings.listed_tokens, {}, &AddedToken::id);
  return settings;
}

}  // namespace shardfit
