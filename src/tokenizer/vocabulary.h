// The tokens of a model, spelled as tokenizer.json spells them: in a byte-level one, each byte is a printable
// character.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace shardfit {

// Ids are below this. The largest vocabularies in use have a sixteenth as many.
constexpr int32_t kTokenIdLimit = 1 << 22;

// Appends the spelling of `bytes`: " a" gives "Ġa".
void append_spelling(std::string_view bytes, std::string& out);

// The reverse. A token with a character that spells no byte stands for itself.
void append_bytes(std::string_view token, std::string& out);

// Many short strings in one allocation, 4 GiB at most.
class StringList {
 public:
  void push_back(std::string_view text) {
    text_ += text;
    starts_.push_back(static_cast<uint32_t>(text_.size()));
  }
  std::string_view operator[](std::size_t i) const { return {text_.data() + starts_[i], starts_[i + 1] - starts_[i]}; }
  std::size_t size() const { return starts_.size() - 1; }

 private:
  std::string text_;
  std::vector<uint32_t> starts_{0};
};

class Vocabulary {
 public:
  // tokens[i] has ids[i]. Of a repeated token, the last id counts.
  Vocabulary(StringList tokens, std::vector<int32_t> ids);

  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;
  int32_t count() const { return count_; }  // Of distinct tokens.
  int32_t id_end() const { return static_cast<int32_t>(by_id_.size()); }

 private:
  static constexpr int32_t kNone = -1;

  std::size_t slot_of(std::string_view token) const;  // Where it is, or would go.

  StringList tokens_;
  std::vector<int32_t> ids_;
  std::vector<int32_t> slots_;  // Indices into tokens_, by open addressing. At most half full.
  std::vector<int32_t> by_id_;  // Indices into tokens_.
  int32_t count_ = 0;
};

}  // namespace shardfit
