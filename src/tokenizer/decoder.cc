#include "tokenizer/decoder.h"

#include <charconv>
#include <optional>
#include <utility>

#include "tokenizer/unicode.h"
#include "tokenizer/vocabulary.h"

namespace shardfit {
namespace {

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

void fuse(std::vector<Spelling>& tokens) {
  std::string text;
  for (const Spelling& token : tokens) text += token.text;
  tokens = {{std::move(text)}};
}

void join_with_spaces(std::vector<Spelling>& tokens) {
  for (std::size_t i = 1; i < tokens.size(); ++i) tokens[i - 1].text += ' ';
}

void decode_byte_level(std::vector<Spelling>& tokens) {
  std::string bytes;
  for (const Spelling& token : tokens) {
    if (token.added) {
      bytes += token.text;
    } else {
      append_bytes(token.text, bytes);
    }
  }
  tokens = {{unicode::replace_invalid(bytes)}};
}

void decode_byte_fallback(std::vector<Spelling>& tokens) {
  std::vector<Spelling> decoded;
  std::string run;
  const auto end_run = [&] {
    if (unicode::find_invalid(run) != std::string_view::npos) {
      decoded.insert(decoded.end(), run.size(), {"\uFFFD"});
    } else if (!run.empty()) {
      decoded.push_back({run});
    }
    run.clear();
  };
  for (Spelling& token : tokens) {
    if (const std::optional<char> byte = fallback_byte(token.text)) {
      run += *byte;
    } else {
      end_run();
      decoded.push_back(std::move(token));
    }
  }
  end_run();
  tokens = std::move(decoded);
}

DecodeStep changing_each(TextChange change) {
  return [change = std::move(change)](std::vector<Spelling>& tokens) {
    std::string storage;
    for (Spelling& token : tokens) token.text = change(token.text, storage);
  };
}

DecodeStep stripping(std::string character, int from_start, int from_end) {
  return [character = std::move(character), from_start, from_end](std::vector<Spelling>& tokens) {
    for (Spelling& token : tokens) {
      std::string_view text = token.text;
      for (int i = 0; i < from_start && text.starts_with(character); ++i) text.remove_prefix(character.size());
      for (int i = 0; i < from_end && text.ends_with(character); ++i) text.remove_suffix(character.size());
      token.text = std::string(text);
    }
  };
}

DecodeStep restoring_spaces(std::string space, bool prefixed) {
  return [space = std::move(space), prefixed](std::vector<Spelling>& tokens) {
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      tokens[i].text = replace_all(tokens[i].text, space, prefixed && i == 0 ? "" : " ");
    }
  };
}

}  // namespace shardfit
