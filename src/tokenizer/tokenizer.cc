#include "tokenizer/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "tokenizer/pipeline.h"
#include "tokenizer/settings.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

constexpr const char* kFileName = "tokenizer.json";

// Offsets have 31 bits, and NFC may triple a text.
constexpr Bytes kMaxText = mib(512);

[[noreturn]] void refuse_folder(const Path& folder) {
  std::error_code ignored;
  std::map<std::string, const char*> others;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const Path name = entry.path().filename();
    if (name.extension() == ".tiktoken") others[name] = "tiktoken";
    if (name.extension() == ".model") others[name] = "SentencePiece or tiktoken";
    if (name == "merges.txt") others[name] = "vocab.json and merges.txt";
  }
  if (others.empty()) {
    throw UserError(fmt::format("{}: there is no {}. Copy the model's tokenizer files into this folder.",
                                folder.string(), kFileName));
  }
  throw UserError(fmt::format(
      "{}: there is no {}, only {}, and a tokenizer in that format ({}) is not supported. If transformers has a fast "
      "tokenizer for this model, its save_pretrained() writes the missing file.",
      folder.string(), kFileName, others.begin()->first, others.begin()->second));
}

// The tokens that are sought in the raw text, or those sought in the normalized text.
AddedTokenMatcher make_matcher(const Pipeline& pipeline, bool normalized) {
  std::vector<AddedToken> tokens;
  std::string storage;
  for (const AddedToken& token : pipeline.added_tokens) {
    if (token.normalized != normalized) continue;
    tokens.push_back(token);
    if (normalized && pipeline.nfc) tokens.back().content = unicode::to_nfc(token.content, storage);
  }
  return AddedTokenMatcher(std::move(tokens));
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const Path& folder)
      : pipeline(read_pipeline(folder / kFileName)),
        settings(read_tokenizer_settings(folder)),
        raw_tokens(make_matcher(pipeline, /*normalized=*/false)),
        normalized_tokens(make_matcher(pipeline, /*normalized=*/true)),
        size(pipeline.bpe.vocabulary().id_end()) {
    for (const AddedToken& token : pipeline.added_tokens) {
      added_ids[token.content] = token.id;
      added_texts[token.id] = token.content;
      size = std::max(size, token.id + 1);
    }
  }

  Pipeline pipeline;
  TokenizerSettings settings;
  AddedTokenMatcher raw_tokens;
  AddedTokenMatcher normalized_tokens;
  std::map<std::string_view, int32_t> added_ids;  // These two view pipeline.added_tokens.
  std::map<int32_t, std::string_view> added_texts;
  int32_t size;
};

bool Tokenizer::exists_in(const Path& model_folder) {
  std::error_code ignored;
  return std::filesystem::exists(model_folder / kFileName, ignored);
}

Tokenizer::Tokenizer(const Path& model_folder) {
  if (!exists_in(model_folder)) refuse_folder(model_folder);
  parts_ = std::make_unique<const Parts>(model_folder);
}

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
  Bpe::Scratch scratch;
  std::string storage;
  const WordSink encode_word = [&](std::string_view word) { pipeline.bpe.encode(word, scratch, ids); };
  const WordSink encode_plain = [&](std::string_view piece) { split_words(pipeline.steps, piece, encode_word); };
  parts_->raw_tokens.encode(text, ids, [&](std::string_view piece) {
    parts_->normalized_tokens.encode(pipeline.nfc ? unicode::to_nfc(piece, storage) : piece, ids, encode_plain);
  });
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string bytes;
  for (const int32_t id : ids) {
    if (const std::optional<std::string_view> token = parts_->pipeline.bpe.vocabulary().token_of(id)) {
      append_bytes(*token, bytes);
    } else if (const auto added = parts_->added_texts.find(id); added != parts_->added_texts.end()) {
      bytes += added->second;
    }
  }
  return unicode::replace_invalid(bytes);
}

std::optional<int32_t> Tokenizer::id_of(std::string_view token) const {
  const auto added = parts_->added_ids.find(token);
  return added != parts_->added_ids.end() ? added->second : parts_->pipeline.bpe.vocabulary().id_of(token);
}

int32_t Tokenizer::size() const { return parts_->size; }
const SpecialTokens& Tokenizer::special_tokens() const { return parts_->settings.special_tokens; }
const std::string& Tokenizer::chat_template() const { return parts_->settings.chat_template; }

}  // namespace shardfit
