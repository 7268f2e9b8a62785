#include "config/hub_access.h"

#include <algorithm>
#include <array>

#include "base/redaction.h"
#include "base/text.h"

namespace shardfit::config {
namespace {

// How the names of such keys end. A plain "_token" or "_secret" would also take in a tokenizer's keys, or a path.
constexpr std::array<std::string_view, 11> kSecretNames = {
    "hub_token",     "hub-token", "auth_token",  "auth-token",     "hf_token",   "api_token",
    "swanlab_token", "api_key",   "lark_secret", "swanlab_secret", "webhook_url"};

bool is_key_of_a_job(std::string_view word) {
  word = word.substr(0, word.find_first_of("=:"));
  return word.starts_with("--") || keys_of(Dialect::kLlamaFactory).find(word) != nullptr ||
         keys_of(Dialect::kSwift).find(word) != nullptr;
}

// The word after any quotes, blanks and colons, of which some may be full-width.
std::string_view next_word(std::string_view rest) {
  const auto is_separator = [](char letter) {
    return static_cast<unsigned char>(letter) >= 0x80 ||
           std::string_view(" \t:=\"'[").find(letter) != std::string_view::npos;
  };
  const auto separators = static_cast<std::size_t>(std::ranges::find_if_not(rest, is_separator) - rest.begin());
  if (separators == 0) return {};
  constexpr std::size_t kLongestSecret = 4096;
  rest = rest.substr(separators, kLongestSecret);
  return rest.substr(0, rest.find_first_of(" \t\n\"'\\,]}"));
}

bool is_on(const char* variable) { return scalar("", "", environment(variable).value_or("")).flag() == true; }

// True asks for the token of a login, and <HUB_TOKEN> is what the Trainer saves in place of one.
Secret read_token(const Settings& settings, std::string_view key) {
  const Value value = settings.cite(key);
  const std::string_view token = trim(value.text);
  if (value.flag() || token.starts_with('<')) return {};
  hide_from_messages(token);
  return Secret(std::string(token));
}

}  // namespace

void read_hub_access(const Settings& settings, bool as_trainer, ModelSettings& model) {
  if (settings.given("use_hf") != nullptr) {
    model.hub = settings.flag("use_hf") ? Hub::kHuggingFace : Hub::kModelScope;
  } else if (is_on("USE_HF")) {
    model.hub = Hub::kHuggingFace;
  } else if (is_on("USE_MODELSCOPE_HUB")) {
    model.hub = Hub::kModelScope;
  }

  model.hugging_face_token = read_token(settings, "hf_hub_token");
  if (model.hugging_face_token.empty()) model.hugging_face_token = read_token(settings, "use_auth_token");
  model.modelscope_token = read_token(settings, "ms_hub_token");

  // No hub is sent the other's token.
  const Secret token = read_token(settings, "hub_token");
  const bool is_hugging_faces = !token.reveal().starts_with("ms-") &&
                                (as_trainer || model.hub == Hub::kHuggingFace || token.reveal().starts_with("hf_"));
  Secret& place = is_hugging_faces ? model.hugging_face_token : model.modelscope_token;
  if (place.empty()) place = token;
}

void hide_secrets_in(std::string_view text) {
  const std::string folded = lower(text);
  for (const std::string_view name : kSecretNames) {
    for (std::size_t at = folded.find(name); at != std::string::npos; at = folded.find(name, at + 1)) {
      const std::string_view word = next_word(text.substr(at + name.size()));
      if (!is_key_of_a_job(word)) hide_from_messages(word);
    }
  }
}

}  // namespace shardfit::config
