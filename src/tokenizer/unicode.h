// UTF-8, character classes and normalization. Text must be valid UTF-8 unless a function says otherwise.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardfit::unicode {

struct Character {
  char32_t code = 0;
  std::size_t size = 0;  // In bytes.
};

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }  // Whether it is inside a character.

Character first_character(std::string_view text);  // `text` is not empty.
Character last_character(std::string_view text);

bool is_space(char32_t code);   // White_Space.
bool is_number(char32_t code);  // \p{N}
bool is_word(char32_t code);    // \w

// These two take any bytes. The first gives npos for valid text; the second puts U+FFFD for each broken sequence.
std::size_t find_invalid(std::string_view bytes);
std::string replace_invalid(std::string_view bytes);

// The result views `text` or `storage`.
std::string_view to_nfc(std::string_view text, std::string& storage);

}  // namespace shardfit::unicode
