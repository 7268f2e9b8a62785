#include "tokenizer/tokenizer.h"

#include <fmt/core.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/pipeline.h"
#include "tokenizer/saving.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

// Offsets have 31 bits, and normalizing may triple a text.
constexpr Bytes kMaxText = mib(512);

// The tokens that are sought in the raw text, or those sought in the normalized text.
AddedTokenMatcher make_matcher(const Pipeline& pipeline, bool normalized) {
  std::vector<AddedToken> tokens;
  std::string storage;
  for (const auto& [content, token] : pipeline.added_tokens) {
    if (token.normalized != normalized) continue;
    tokens.push_back(token);
    if (normalized) tokens.back().content = normalize(pipeline.normalizer, content, storage);
    if (tokens.back().content.empty()) tokens.pop_back();
  }
  std::ranges::stable_sort(tokens, {}, &AddedToken::id);  // Of two that are normalized alike, the first counts.
  return AddedTokenMatcher(std::move(tokens));
}

std::string sha256(std::string_view content) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHARDFIT_ASSERT(SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest.data()));
  std::string text;
  for (const unsigned char byte : digest) text += fmt::format("{:02x}", byte);
  return text;
}

}  // namespace

struct Tokenizer::Parts {
  Parts(const Path& model_folder, const std::vector<std::string>& plain, const std::vector<std::string>& special)
      : folder(model_folder), settings(read_tokenizer_settings(folder)), pipeline(read_pipeline(folder, settings)) {
    for (const std::string& text : plain) add(text, /*special=*/false);
    for (const std::string& text : special) add(text, /*special=*/true);
    special_tokens = {pipeline.role("bos_token"), pipeline.role("eos_token"), pipeline.role("pad_token")};
    raw_tokens = make_matcher(pipeline, /*normalized=*/false);
    normalized_tokens = make_matcher(pipeline, /*normalized=*/true);
    size = pipeline.model->vocabulary().id_end();
    for (const auto& [content, token] : pipeline.added_tokens) {
      added_texts[token.id] = content;
      size = std::max(size, token.id + 1);
    }
  }

  void add(const std::string& text, bool special) {
    if (text.size() > kMaxAddedTokenBytes || unicode::find_invalid(text) != std::string_view::npos) {
      throw UserError(
          fmt::format("the token {} cannot be added: a token is at most {} bytes of valid UTF-8. Correct it.",
                      in_quotes(unicode::replace_invalid(text)), kMaxAddedTokenBytes));
    }
    if (text.empty() || pipeline.added_tokens.contains(text)) return;
    pipeline.add({.content = text, .special = special, .normalized = !special});
    new_tokens.push_back({pipeline.added_tokens.at(text).id, text, special});
  }

  std::optional<Spelling> spelling_of(int32_t id) const {
    if (const auto token = pipeline.model->vocabulary().token_of(id)) return Spelling{std::string(*token)};
    const auto added = added_texts.find(id);
    if (added == added_texts.end()) return std::nullopt;
    return Spelling{std::string(added->second), /*added=*/true};
  }

  Path folder;
  TokenizerSettings settings;
  Pipeline pipeline;
  std::vector<NewToken> new_tokens;
  SpecialTokens special_tokens;
  AddedTokenMatcher raw_tokens;
  AddedTokenMatcher normalized_tokens;
  std::map<int32_t, std::string_view> added_texts;  // Views pipeline.added_tokens.
  int32_t size = 0;
};

bool Tokenizer::exists_in(const Path& model_folder) { return !vocabulary_files(model_folder).empty(); }

Tokenizer::Tokenizer(const Path& model_folder, const std::vector<std::string>& added_tokens,
                     const std::vector<std::string>& added_special_tokens)
    : parts_(std::make_unique<const Parts>(model_folder, added_tokens, added_special_tokens)) {}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& ids) const {
  if (const Bytes size{std::ssize(text)}; size > kMaxText) {
    throw UserError(fmt::format("this text has {}, and the limit for one text is {}. Split it into several rows.",
                                format_bytes(size), format_bytes(kMaxText)));
  }
  if (const std::size_t at = unicode::find_invalid(text); at != std::string_view::npos) {
    throw UserError(fmt::format("this text is not valid UTF-8 at byte {} (0x{:02X}). Save its file as UTF-8.", at + 1,
                                static_cast<uint8_t>(text[at])));
  }

  const Pipeline& pipeline = parts_->pipeline;
  std::string storage;
  const WordSink encode_word = [&](std::string_view word) { pipeline.model->encode(word, ids); };
  parts_->raw_tokens.encode(text, ids, [&](std::string_view raw) {
    const std::string_view normalized = normalize(pipeline.normalizer, raw, storage);
    parts_->normalized_tokens.encode(normalized, ids, [&](std::string_view piece) {
      split_words(pipeline.steps, piece, raw.data() == text.data() && piece.data() == normalized.data(), encode_word);
    });
  });
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::vector<Spelling> tokens;
  for (const int32_t id : ids) {
    if (std::optional<Spelling> spelling = parts_->spelling_of(id)) tokens.push_back(*std::move(spelling));
  }
  for (const DecodeStep& step : parts_->pipeline.decoder) step(tokens);
  fuse(tokens);
  return std::move(tokens.front().text);
}

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const { return parts_->pipeline.id_of(token); }

std::optional<std::string> Tokenizer::token_of(int32_t id) const {
  std::optional<Spelling> spelling = parts_->spelling_of(id);
  return spelling ? std::optional(std::move(spelling->text)) : std::nullopt;
}

bool Tokenizer::is_special(int32_t id) const {
  const auto added = parts_->added_texts.find(id);
  return added != parts_->added_texts.end() && parts_->pipeline.added_tokens.find(added->second)->second.special;
}

int32_t Tokenizer::size() const { return parts_->size; }
const SpecialTokens& Tokenizer::special_tokens() const { return parts_->special_tokens; }
const Framing& Tokenizer::framing() const { return parts_->pipeline.framing; }
const std::map<std::string, std::string>& Tokenizer::named_tokens() const { return parts_->pipeline.roles; }
const std::map<std::string, std::string>& Tokenizer::chat_templates() const { return parts_->settings.chat_templates; }
const std::vector<NewToken>& Tokenizer::new_tokens() const { return parts_->new_tokens; }

const std::string& Tokenizer::chat_template() const {
  static const std::string none;
  const auto found = chat_templates().find(kDefaultTemplate);
  return found == chat_templates().end() ? none : found->second;
}

std::string Tokenizer::fingerprint() const {
  const Path& folder = parts_->folder;
  // The class and the size cover what was taken from config.json and the model's code.
  std::string summary = fmt::format("{} {}\n", static_cast<int>(parts_->settings.kind), size());
  for (const std::vector<std::string>& names : {vocabulary_files(folder), settings_files(folder)}) {
    for (const std::string& name : names) summary += fmt::format("{} {}\n", name, sha256(read_file(folder / name)));
  }
  for (const NewToken& token : new_tokens()) summary += fmt::format("{} {}\n", token.special, sha256(token.text));
  return sha256(summary);
}

void Tokenizer::save(const Path& folder) const {
  save_vocabulary(parts_->folder, parts_->pipeline, new_tokens(), folder);
}

}  // namespace shardfit
