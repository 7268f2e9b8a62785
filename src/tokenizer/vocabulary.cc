#include "tokenizer/vocabulary.h"

#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "tokenizer/unicode.h"

namespace shardfit {
namespace {

// A printable Latin-1 byte keeps its code point. The 68 others take U+0100 onward, in order.
struct Alphabet {
  std::array<char32_t, 256> code_of{};
  std::array<int, 256 + 68> byte_of{};  // -1 for a character that spells none.

  constexpr Alphabet() {
    byte_of.fill(-1);
    char32_t spare = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
      code_of[byte] = printable ? byte : spare++;
      byte_of[code_of[byte]] = byte;
    }
  }
};
constexpr Alphabet kAlphabet;

}  // namespace

void append_spelling(std::string_view bytes, std::string& out) {
  for (const char byte : bytes) {
    const char32_t code = kAlphabet.code_of[static_cast<uint8_t>(byte)];
    if (code < 0x80) {
      out += byte;
    } else {
      out += static_cast<char>(0xC0 | code >> 6);
      out += static_cast<char>(0x80 | (code & 0x3F));
    }
  }
}

void append_bytes(std::string_view token, std::string& out) {
  const std::size_t start = out.size();
  for (std::string_view rest = token; !rest.empty();) {
    const auto [code, size] = unicode::first_character(rest);
    if (code >= kAlphabet.byte_of.size() || kAlphabet.byte_of[code] < 0) {
      out.resize(start);
      out += token;
      return;
    }
    out += static_cast<char>(kAlphabet.byte_of[code]);
    rest.remove_prefix(size);
  }
}

Vocabulary::Vocabulary(StringList tokens, std::vector<int32_t> ids)
    : tokens_(std::move(tokens)), ids_(std::move(ids)), slots_(std::bit_ceil(2 * ids_.size() + 1), kNone) {
  for (int32_t index = 0; index < std::ssize(ids_); ++index) {
    int32_t& slot = slots_[slot_of(tokens_[index])];
    if (slot == kNone) ++count_;
    slot = index;
    if (ids_[index] >= id_end()) by_id_.resize(ids_[index] + 1, kNone);
    by_id_[ids_[index]] = index;
  }
}

std::size_t Vocabulary::slot_of(std::string_view token) const {
  const std::size_t mask = slots_.size() - 1;
  std::size_t slot = std::hash<std::string_view>()(token) & mask;
  while (slots_[slot] != kNone && tokens_[slots_[slot]] != token) slot = (slot + 1) & mask;
  return slot;
}

std::optional<int32_t> Vocabulary::id_of(std::string_view token) const {
  const int32_t index = slots_[slot_of(token)];
  if (index == kNone) return std::nullopt;
  return ids_[index];
}

std::optional<std::string_view> Vocabulary::token_of(int32_t id) const {
  if (id < 0 || id >= id_end() || by_id_[id] == kNone) return std::nullopt;
  return tokens_[by_id_[id]];
}

}  // namespace shardfit
