#include "tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "base/error.h"

namespace shardfit::unicode {
namespace {

constexpr auto kNfc = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

struct Sequence {
  std::size_t size = 0;  // Of a broken one: the bytes that could still have begun a character, at least one.
  bool valid = false;
};

// The narrower ranges of the second byte rule out overlong forms, surrogates and anything above U+10FFFF.
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return {1, lead < 0x80};
  const std::size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (std::size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == bytes.size() || static_cast<uint8_t>(bytes[i]) < low || static_cast<uint8_t>(bytes[i]) > high) {
      return {i, false};
    }
  }
  return {size, true};
}

bool in_categories(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return first <= category && category <= last;
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Appends the composed form of the decomposed `codes`, and empties them. The marks are ordered here because utf8proc's
// own sort is quadratic in the length of a run.
void flush_composed(std::vector<int32_t>& codes, std::string& out) {
  if (codes.size() > 1) {
    const auto is_mark = [](int32_t code) { return combining_class(code) != 0; };
    for (auto end = codes.begin(); end != codes.end();) {
      const auto begin = std::find_if(end, codes.end(), is_mark);
      end = std::find_if_not(begin, codes.end(), is_mark);
      if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
    }
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kNfc));
  }
  for (const int32_t code : codes) {
    std::array<char, 4> bytes{};
    out.append(bytes.data(), utf8proc_encode_char(code, reinterpret_cast<uint8_t*>(bytes.data())));
  }
  codes.clear();
}

// True only of characters that NFC neither changes nor joins to what precedes them. U+11A7 must be among them:
// utf8proc takes it for an empty final consonant, and drops it after a Hangul syllable.
bool is_boundary(char32_t code) { return code < 0x300 || code == 0x11A7 || (code >= 0x4E00 && code <= 0x9FFF); }

}  // namespace

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  SHARDFIT_ASSERT(size > 0);
  return {static_cast<char32_t>(code), static_cast<std::size_t>(size)};
}

Character last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (is_continuation(text[start])) --start;
  return first_character(text.substr(start));
}

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_number(char32_t code) {
  return code < 0x80 ? code >= '0' && code <= '9' : in_categories(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
}

bool is_word(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) { return first <= code && code <= last; };
  // Letters, marks, decimal and letter numbers; connectors; the two joiners; circled and squared letters.
  return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         in_categories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC) || within(0x200C, 0x200D) ||
         within(0x24B6, 0x24E9) || within(0x1F130, 0x1F149) || within(0x1F150, 0x1F169) || within(0x1F170, 0x1F189);
}

std::size_t find_invalid(std::string_view bytes) {
  for (std::size_t at = 0; at < bytes.size();) {
    if (static_cast<uint8_t>(bytes[at]) < 0x80) {
      ++at;
      continue;
    }
    const Sequence sequence = first_sequence(bytes.substr(at));
    if (!sequence.valid) return at;
    at += sequence.size;
  }
  return std::string_view::npos;
}

std::string replace_invalid(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    text += sequence.valid ? bytes.substr(0, sequence.size) : "\uFFFD";
    bytes.remove_prefix(sequence.size);
  }
  return text;
}

std::string_view to_nfc(std::string_view text, std::string& storage) {
  storage.clear();
  std::vector<int32_t> codes;
  std::size_t done = 0;      // The text before this is in `storage`.
  std::size_t boundary = 0;  // The last boundary character, from which a stretch to be normalized starts.
  for (std::size_t at = 0; at < text.size();) {
    Character next = first_character(text.substr(at));
    if (is_boundary(next.code)) {
      boundary = at;
      at += next.size;
      continue;
    }
    storage += text.substr(done, boundary - done);
    for (at = boundary; at < text.size(); at += next.size) {
      next = first_character(text.substr(at));
      if (at > boundary && is_boundary(next.code)) break;
      std::array<int32_t, 8> parts{};  // A canonical decomposition has at most four.
      const auto count =
          utf8proc_decompose_char(static_cast<int32_t>(next.code), parts.data(), parts.size(), kNfc, nullptr);
      SHARDFIT_ASSERT(count > 0 && count <= std::ssize(parts));
      codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    }
    flush_composed(codes, storage);
    done = at;
  }
  if (done == 0) return text;
  storage += text.substr(done);
  return storage;
}

}  // namespace shardfit::unicode
