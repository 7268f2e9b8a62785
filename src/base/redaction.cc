#include "base/redaction.h"

#include <algorithm>
#include <array>
#include <functional>
#include <mutex>
#include <optional>
#include <set>

#include "base/text.h"

namespace shardfit {
namespace {

constexpr std::string_view kMask = "***";
constexpr std::size_t kShortestSecret = 8;
constexpr std::array kTokenVariables = {"HF_TOKEN",      "HUGGING_FACE_HUB_TOKEN", "MODELSCOPE_API_TOKEN",
                                        "WANDB_API_KEY", "SWANLAB_API_KEY",        "MLFLOW_TRACKING_TOKEN"};

constexpr std::string_view kAlphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
constexpr std::string_view kEndsOfUrl = " \t\r\n\"'\\<>#";

struct TokenForm {
  std::string_view prefix;
  std::string_view letters;
  std::size_t least;  // Of those letters.
};

// Hugging Face's, of today and of old, and ModelScope's.
constexpr std::array kTokenForms = {TokenForm{"hf_", kAlphanumeric, 30}, TokenForm{"api_org_", kAlphanumeric, 30},
                                    TokenForm{"ms-", "0123456789abcdef-", 36}};

struct KnownSecrets {
  std::mutex mutex;
  std::set<std::string, std::greater<>> texts;  // Each comes before those that it starts with.
};

KnownSecrets& known_secrets() {
  static KnownSecrets secrets;
  return secrets;
}

// `secret_length` is given what follows each `start`, and says how much of that is to be hidden.
template <class Length>
void mask_after(std::string_view start, bool keeps_start, std::string& text, Length secret_length) {
  std::string result;
  std::string_view rest = text;
  for (std::size_t at = rest.find(start); at != std::string_view::npos; at = rest.find(start)) {
    result += rest.substr(0, at);
    rest.remove_prefix(at + start.size());
    const std::optional<std::size_t> length = secret_length(rest);
    if (keeps_start || !length) result += start;
    if (length) result += kMask;
    rest.remove_prefix(length.value_or(0));
  }
  text = result.append(rest);
}

void mask_text(std::string_view secret, std::string& text) {
  if (secret.size() < kShortestSecret) return;
  mask_after(secret, /*keeps_start=*/false, text,
             [](std::string_view /*rest*/) { return std::optional<std::size_t>(0); });
}

void mask_form(const TokenForm& form, std::string& text) {
  mask_after(form.prefix, /*keeps_start=*/false, text, [&form](std::string_view rest) {
    const std::size_t length = std::min(rest.find_first_not_of(form.letters), rest.size());
    return length >= form.least ? std::optional(length) : std::nullopt;
  });
}

// https://user:password@host/path?token=...
void mask_credentials(std::string& text) {
  mask_after("://", /*keeps_start=*/true, text, [](std::string_view rest) {
    const std::string_view authority = rest.substr(0, rest.find('/'));
    const std::size_t at = authority.substr(0, authority.find_first_of(kEndsOfUrl)).rfind('@');
    return at != std::string_view::npos ? std::optional(at) : std::nullopt;
  });
  for (const std::string_view name : {"?token=", "&token=", "?access_token=", "&access_token=", "Signature="}) {
    mask_after(name, /*keeps_start=*/true, text, [](std::string_view rest) {
      const std::string_view value = rest.substr(0, rest.find_first_of(kEndsOfUrl));
      return std::optional(std::min(value.find('&'), value.size()));
    });
  }
}

}  // namespace

void hide_from_messages(std::string_view secret) {
  if (secret.size() < kShortestSecret) return;
  const std::lock_guard lock(known_secrets().mutex);
  known_secrets().texts.emplace(secret);
}

std::string redacted(std::string_view text) {
  std::string result(text);
  {
    const std::lock_guard lock(known_secrets().mutex);
    for (const std::string& secret : known_secrets().texts) mask_text(secret, result);
  }
  for (const char* name : kTokenVariables) mask_text(trim(environment(name).value_or("")), result);
  for (const TokenForm& form : kTokenForms) mask_form(form, result);
  mask_credentials(result);
  return result;
}

}  // namespace shardfit
