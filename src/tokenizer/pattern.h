// Regular expressions in Oniguruma, the engine that `tokenizers` uses: others read the same patterns differently.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

struct re_pattern_buffer;

namespace shardfit {

// Any number of threads may search with one at once.
class Pattern {
 public:
  enum class Syntax { kRegex, kLiteral };

  // Throws UserError, starting with `place`, if it does not compile.
  Pattern(std::string_view pattern, Syntax syntax, const std::string& place);

  // Reports the matches in order, as byte offsets; they do not overlap, and may be empty. `text` is valid UTF-8 of
  // fewer than 2^31 bytes. Throws UserError if one match has to backtrack over millions of characters.
  void for_each_match(std::string_view text, const std::function<void(std::size_t, std::size_t)>& report) const;

 private:
  std::unique_ptr<re_pattern_buffer, void (*)(re_pattern_buffer*)> regex_;
};

}  // namespace shardfit
