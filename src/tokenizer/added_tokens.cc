#include "tokenizer/added_tokens.h"

#include <algorithm>
#include <span>
#include <utility>

#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

bool touches_word(std::string_view text, std::size_t begin, std::size_t end) {
  return (begin > 0 && unicode::is_word(unicode::last_character(text.substr(0, begin)).code)) ||
         (end < text.size() && unicode::is_word(unicode::first_character(text.substr(end)).code));
}

// Where the white space that ends at `at` begins, but not before `limit`.
std::size_t space_begin(std::string_view text, std::size_t at, std::size_t limit) {
  while (at > limit) {
    const auto [code, size] = unicode::last_character(text.substr(0, at));
    if (!unicode::is_space(code)) return at;
    at -= size;
  }
  return limit;
}

std::size_t space_end(std::string_view text, std::size_t at) {
  while (at < text.size()) {
    const auto [code, size] = unicode::first_character(text.substr(at));
    if (!unicode::is_space(code)) break;
    at += size;
  }
  return at;
}

}  // namespace

AddedTokenMatcher::AddedTokenMatcher(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::ranges::stable_sort(tokens_, {}, &AddedToken::content);
  const auto repeats = std::ranges::unique(tokens_, {}, &AddedToken::content);
  tokens_.erase(repeats.begin(), repeats.end());
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<uint8_t>(token.content[0]));
}

const AddedToken* AddedTokenMatcher::longest_prefix(std::string_view text) const {
  const AddedToken* longest = nullptr;
  std::span<const AddedToken> range = tokens_;  // Those that start with text[0, i) and are longer.
  for (std::size_t i = 0; i < text.size() && !range.empty(); ++i) {
    const auto byte_i = [i](const AddedToken& token) { return static_cast<uint8_t>(token.content[i]); };
    range = std::ranges::equal_range(range, static_cast<uint8_t>(text[i]), {}, byte_i);
    if (!range.empty() && range.front().content.size() == i + 1) {
      longest = &range.front();
      range = range.subspan(1);
    }
  }
  return longest;
}

void AddedTokenMatcher::encode(std::string_view text, std::vector<int32_t>& ids,
                               const std::function<void(std::string_view)>& encode_rest) const {
  std::size_t done = 0;
  // As in `tokenizers`, the search goes on inside white space that a token has swallowed. Remembering its end keeps
  // that linear.
  std::size_t swallowed = 0;
  for (std::size_t at = 0; at < text.size();) {
    const AddedToken* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    std::size_t begin = at;
    std::size_t end = at += token->content.size();
    if (token->single_word && touches_word(text, begin, end)) continue;
    if (token->lstrip) begin = space_begin(text, begin, done);
    if (token->rstrip) end = swallowed = space_end(text, std::max(end, swallowed));
    if (done < begin) encode_rest(text.substr(done, begin - done));
    if (begin < end) ids.push_back(token->id);
    done = end;
  }
  if (done < text.size()) encode_rest(text.substr(done));
}

}  // namespace shardfit
