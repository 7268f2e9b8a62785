// An answer's ids as text, while they arrive.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/tokenizer.h"

namespace shardfit {

// As transformers' decode().
std::string text_of(std::span<const int32_t> ids, const Tokenizer& tokenizer, bool skip_special_tokens);

// Gives whole UTF-8 characters only: a character that spans several tokens waits for the last of them.
class AnswerStream {
 public:
  AnswerStream(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(tokenizer), skip_special_tokens_(skip_special_tokens) {}

  // Each returns the text that is new. finish() gives what still waits, with U+FFFD for a broken character.
  std::string add(int32_t id);
  std::string finish();

 private:
  std::string waiting_text() const;

  const Tokenizer& tokenizer_;
  bool skip_special_tokens_;
  // The ids of the last text that was given, then those that wait. The former tell a decoder that the latter do not
  // start a text, so that it keeps their leading space.
  std::vector<int32_t> ids_;
  std::size_t given_ = 0;
};

// Valid UTF-8 with each control character but line feed and tab spelled out, as in \x1b. A terminal would obey them.
std::string without_controls(std::string_view text);

}  // namespace shardfit
