// Text inside a Jinja template.
#pragma once

#include <string>
#include <string_view>

namespace shardfit {

// A string literal whose value is exactly `text`.
inline std::string jinja_literal(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string literal = "'";
  for (const char letter : text) {
    if (letter == '\n') {
      literal += "\\n";
    } else if (letter == '\\' || letter == '\'') {
      literal += {'\\', letter};
    } else if (static_cast<unsigned char>(letter) < 0x20) {
      literal += {'\\', 'x', kDigits[letter / 16], kDigits[letter % 16]};
    } else {
      literal += letter;
    }
  }
  return literal + "'";
}

// A tag that prints `text`, whatever is in it.
inline std::string jinja_print(std::string_view text) {
  return text.empty() ? "" : "{{ " + jinja_literal(text) + " }}";
}

}  // namespace shardfit
