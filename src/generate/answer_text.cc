#include "generate/answer_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

// A model may have more ids than its tokenizer.
bool is_shown(int32_t id, const Tokenizer& tokenizer, bool skip_special_tokens) {
  return tokenizer.token_of(id) && !(skip_special_tokens && tokenizer.is_special(id));
}

}  // namespace

std::string text_of(std::span<const int32_t> ids, const Tokenizer& tokenizer, bool skip_special_tokens) {
  std::vector<int32_t> shown;
  std::ranges::copy_if(ids, std::back_inserter(shown),
                       [&](int32_t id) { return is_shown(id, tokenizer, skip_special_tokens); });
  return tokenizer.decode(shown);
}

std::string AnswerStream::waiting_text() const {
  const std::string before = tokenizer_.decode(std::span(ids_).first(given_));
  const std::string all = tokenizer_.decode(ids_);
  // One stray byte token turns a whole run of them into U+FFFD, also those whose character has been given.
  return all.starts_with(before) ? all.substr(before.size()) : tokenizer_.decode(std::span(ids_).subspan(given_));
}

std::string AnswerStream::add(int32_t id) {
  if (!is_shown(id, tokenizer_, skip_special_tokens_)) return "";
  ids_.push_back(id);
  return waiting_text().ends_with("\uFFFD") ? "" : finish();
}

std::string AnswerStream::finish() {
  std::string text = waiting_text();
  ids_.erase(ids_.begin(), ids_.begin() + static_cast<std::ptrdiff_t>(given_));
  given_ = ids_.size();
  return text;
}

std::string without_controls(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const auto [code, size] = unicode::first_character(text);
    const bool is_control = (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code <= 0x9F);
    safe += is_control ? fmt::format("\\x{:02x}", static_cast<unsigned>(code)) : std::string(text.substr(0, size));
    text.remove_prefix(size);
  }
  return safe;
}

}  // namespace shardfit
