// Byte-level vocabularies that come without a pipeline: tiktoken's ranks, and vocab.json with merges.txt.
#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/bpe.h"
#include "tokenizer/document.h"
#include "tokenizer/forms.h"
#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

using enum TokenizerClass;

constexpr std::size_t kMaxTokenBytes = 1024;  // Finding a token's merges takes the square of its length.
constexpr int kQwenExtraTokens = 205;

[[noreturn]] void refuse_line(const Path& path, int64_t line, std::string_view problem) {
  throw UserError(fmt::format("{}:{}: {}. Restore the model's own file.", path.string(), line, problem));
}

// Hands over each line that is not blank, trimmed, with its number.
template <class Visit>
void for_each_line(std::string_view content, const Visit& visit) {
  for (int64_t number = 1; !content.empty(); ++number) {
    const std::string_view line = content.substr(0, content.find('\n'));
    content.remove_prefix(std::min(line.size() + 1, content.size()));
    if (!trim(line).empty()) visit(trim(line), number);
  }
}

struct RankedToken {
  std::string bytes;
  int32_t rank = 0;
};

std::optional<RankedToken> parse_rank_line(std::string_view line) {
  const std::size_t space = line.find(' ');
  if (space == 0 || space % 4 != 0 || space / 4 * 3 > kMaxTokenBytes) return std::nullopt;
  const std::optional<int64_t> rank = parse_integer(line.substr(space + 1));
  const std::size_t padding = space - std::min(line.find('='), space);
  if (!rank || *rank < 0 || *rank >= kTokenIdLimit || padding > 2) return std::nullopt;
  std::string bytes(space / 4 * 3, '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(line.data()), static_cast<int>(space));
  if (size != std::ssize(bytes)) return std::nullopt;
  bytes.resize(bytes.size() - padding);
  return RankedToken{std::move(bytes), static_cast<int32_t>(*rank)};
}

Pipeline byte_level_pipeline(const Path& path, Vocabulary vocabulary, const std::vector<Merge>& merges,
                             bool ignore_merges, std::string_view pattern) {
  Pipeline pipeline{.decoder = {decode_byte_level}, .next_id = vocabulary.id_end()};
  pipeline.steps.push_back({.pattern = Pattern(pattern, Pattern::Syntax::kRegex, path.string())});
  pipeline.model =
      std::make_unique<Bpe>(std::move(vocabulary), merges, BpeOptions{.ignore_merges = ignore_merges}, path.string());
  return pipeline;
}

Pipeline read_ranks(const Path& path, std::string_view content, std::string_view pattern) {
  VocabularyTables tables;
  std::string spelling;
  for_each_line(content, [&](std::string_view line, int64_t number) {
    const std::optional<RankedToken> token = parse_rank_line(line);
    if (!token) refuse_line(path, number, fmt::format("{} is not a token in base64 and its rank", in_quotes(line)));
    spelling.clear();
    append_spelling(token->bytes, spelling);
    tables.tokens.push_back(spelling);
    tables.ids.push_back(token->rank);
  });
  const auto lines = std::ssize(tables.ids);
  Vocabulary vocabulary(std::move(tables.tokens), std::move(tables.ids));

  // The special tokens are numbered from the count, and there is no token for what is unknown.
  bool complete = vocabulary.count() == lines && vocabulary.id_end() == lines;
  for (int32_t id = 0; id < vocabulary.id_end(); ++id) complete &= vocabulary.token_of(id).has_value();
  for (int byte = 0; byte < 256; ++byte) {
    spelling.clear();
    append_spelling(std::string(1, static_cast<char>(byte)), spelling);
    complete &= vocabulary.id_of(spelling).has_value();
  }
  if (!complete) {
    throw UserError(
        fmt::format("{}: the tokens must be distinct, include each single byte, and be ranked from 0 without a gap. "
                    "Restore the model's own file.",
                    path.string()));
  }
  const std::vector<Merge> merges = merges_by_id(vocabulary);
  Pipeline pipeline = byte_level_pipeline(path, std::move(vocabulary), merges, /*ignore_merges=*/true, pattern);
  pipeline.keeps_stated_ids = true;
  return pipeline;
}

// These files do not say how text is cut into words, and a guess would give wrong ids in silence.
[[noreturn]] void refuse_class(const Path& path, std::string_view form, std::string_view classes) {
  throw UserError(
      fmt::format("{}: {} can be read only where the tokenizer_class in tokenizer_config.json is {}. Copy the model's "
                  "tokenizer.json into this folder; save_pretrained() of a fast tokenizer in transformers writes one.",
                  path.string(), form, classes));
}

}  // namespace

bool looks_like_ranks(std::string_view content) {
  return parse_rank_line(trim(content.substr(0, content.find('\n')))).has_value();
}

Pipeline read_qwen_ranks(const Path& path, std::string_view content) {
  Pipeline pipeline = read_ranks(path, content, kQwenPattern);
  pipeline.normalizer = {unicode::to_nfc};
  std::vector<std::string> specials = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"};
  for (int i = 0; i < kQwenExtraTokens; ++i) specials.push_back(fmt::format("<|extra_{}|>", i));
  for (std::string& text : specials) {
    pipeline.add({.content = std::move(text), .id = pipeline.next_id, .special = true, .normalized = true});
  }
  return pipeline;
}

Pipeline read_glm4_ranks(const Path& path, std::string_view content, const TokenizerSettings& settings) {
  if (settings.kind != kChatGlm) refuse_class(path, "tiktoken ranks", "ChatGLM4Tokenizer");
  Pipeline pipeline = read_ranks(path, content, kGlm4Pattern);
  if (!settings.listed_in_config || settings.listed_tokens.empty()) {  // The first release had them in its code.
    for (const char* text :
         {"<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", "<|system|>", "<|user|>", "<|assistant|>",
          "<|observation|>", "<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"}) {
      pipeline.add({.content = text, .id = pipeline.next_id, .special = true});
    }
  }
  pipeline.roles = {{"eos_token", "<|endoftext|>"}, {"pad_token", "<|endoftext|>"}};
  return pipeline;
}

Pipeline read_merges_form(const Path& path, const TokenizerSettings& settings) {
  const bool qwen = settings.kind == kQwen2 || settings.kind == kQwen35;
  if (!qwen && settings.kind != kGpt2)
    refuse_class(path, "vocab.json and merges.txt", "GPT2Tokenizer or Qwen2Tokenizer");
  VocabularyTables tables = read_vocab_json(path);
  const Path merges_path = path.parent_path() / "merges.txt";
  for_each_line(read_vocabulary_file(merges_path), [&](std::string_view line, int64_t number) {
    if (number == 1 && line.starts_with("#version")) return;
    const std::size_t space = line.find(' ');
    if (space == std::string_view::npos || space != line.rfind(' ')) {
      refuse_line(merges_path, number, fmt::format("{} is not two tokens", in_quotes(line)));
    }
    tables.merges.push_back(line.substr(0, space));
    tables.merges.push_back(line.substr(space + 1));
  });
  Vocabulary vocabulary(std::move(tables.tokens), std::move(tables.ids));
  const std::vector<Merge> merges = listed_merges(vocabulary, tables.merges, merges_path.string() + ": merges");
  Pipeline pipeline = byte_level_pipeline(path, std::move(vocabulary), merges, /*ignore_merges=*/false,
                                          settings.kind == kQwen35 ? kQwen35Pattern
                                          : qwen                   ? kQwenPattern
                                                                   : kGpt2Pattern);
  if (qwen) pipeline.normalizer = {unicode::to_nfc};
  if (settings.add_prefix_space.value_or(false)) {
    // GPT-2's class puts the space before the text, and Qwen2's before each word.
    (qwen ? pipeline.steps.emplace_back() : pipeline.steps.front()).prefix = SplitStep::Prefix::kAlways;
  }
  return pipeline;
}

}  // namespace shardfit
