#include "tokenizer/settings.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"

namespace shardfit {
namespace {

bool is_there(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

class SettingsFile {
 public:
  explicit SettingsFile(Path path)
      : path_(std::move(path)), values_(is_there(path_) ? read_json_object(path_) : Json::object()) {}

  bool has(const char* key) const { return values_.contains(key); }

  // No value if the file is silent; empty text if it says that there is no such token.
  std::optional<std::string> token(const char* key) const {
    if (!has(key)) return std::nullopt;
    const Json& value = values_[key];
    if (value.is_null()) return "";
    const Json& content = value.contains("content") ? value["content"] : value;
    if (!content.is_string()) refuse(key, R"(a string, or an object with a string as its "content")");
    return content.get<std::string>();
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
  [[noreturn]] void refuse(const char* key, const char* forms) const {
    throw UserError(fmt::format("{}: {} must be {}. Correct it.", path_.string(), key, forms));
  }

  Path path_;
  Json values_;
};

}  // namespace

TokenizerSettings read_tokenizer_settings(const Path& model_folder) {
  const SettingsFile config(model_folder / "tokenizer_config.json");
  const SettingsFile map(model_folder / "special_tokens_map.json");
  // As in transformers, the map overrides only a config of the old kind, which lists no added tokens.
  const bool config_wins = config.has("added_tokens_decoder");
  const auto token = [&](const char* key) {
    const std::optional<std::string> preferred = (config_wins ? config : map).token(key);
    return preferred ? *preferred : (config_wins ? map : config).token(key).value_or("");
  };
  const Path jinja = model_folder / "chat_template.jinja";
  return {{token("bos_token"), token("eos_token"), token("pad_token")},
          is_there(jinja) ? read_file(jinja, mib(16)) : config.chat_template()};
}

}  // namespace shardfit
