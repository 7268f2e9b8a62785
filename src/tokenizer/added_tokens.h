// Tokens that are cut out of the text whole, before the rest is split into words.
#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace shardfit {

constexpr std::size_t kMaxAddedTokenBytes = 1024;  // Bounds the work of matching at one position.

struct AddedToken {
  static constexpr int32_t kNoId = -1;

  std::string content;  // Not empty.
  int32_t id = kNoId;
  bool special = false;      // Makes no difference to the ids.
  bool normalized = false;   // Sought in the normalized text, not the raw.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
  bool single_word = false;  // Does not match where a word character touches it.
};

class AddedTokenMatcher {
 public:
  AddedTokenMatcher() = default;
  explicit AddedTokenMatcher(std::vector<AddedToken> tokens);

  // Goes through `text` in order: appends the id of each token in it (the leftmost, then the longest), and hands each
  // non-empty stretch between tokens to `encode_rest`.
  void encode(std::string_view text, std::vector<int32_t>& ids,
              const std::function<void(std::string_view)>& encode_rest) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // Sorted by content, so that those with a common prefix form a range.
  std::bitset<256> first_bytes_;
};

}  // namespace shardfit
