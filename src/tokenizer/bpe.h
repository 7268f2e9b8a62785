// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/word_model.h"

namespace shardfit {

struct BpeOptions {
  bool byte_level = true;              // A word starts as its bytes. Otherwise, as its characters.
  bool byte_fallback = false;          // A character that has no token starts as <0x..> for each of its bytes.
  bool ignore_merges = false;          // A word that is a token stays whole.
  std::optional<std::string> unknown;  // Stands for what has no token. Without it, that is dropped.
  bool fuse_unknown = false;           // One unknown token for a run.
};

struct Merge {
  int32_t left = -1, right = -1, rank = -1, merged = -1;
};

// `pairs` holds the left and the right token of each merge in turn, lowest rank first. Throws UserError, starting with
// `place` and the merge's index, for a token that the vocabulary lacks.
std::vector<Merge> listed_merges(const Vocabulary& vocabulary, const StringList& pairs, const std::string& place);

// tiktoken's rule: any two tokens that together spell a third merge into it, and its id is the rank.
std::vector<Merge> merges_by_id(const Vocabulary& vocabulary);

class Bpe final : public WordModel {
 public:
  // Throws UserError, naming `source`, if the vocabulary does not suit the options.
  Bpe(Vocabulary vocabulary, const std::vector<Merge>& merges, BpeOptions options, const std::string& source);

  void encode(std::string_view word, std::vector<int32_t>& ids) const override;  // Takes O(n log n).
  const Vocabulary& vocabulary() const override { return vocabulary_; }

 private:
  static constexpr int32_t kNone = -1;

  struct Scratch;

  void find_seams(const std::vector<Merge>& merges);
  std::size_t slot_of(int32_t left, int32_t right) const;  // Where that merge is, or would go.
  void encode_uncached(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;
  void make_symbols(std::string_view word, Scratch& scratch) const;
  void merge_all(Scratch& scratch) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  std::vector<Merge> merges_;                // By open addressing. At most half full.
  std::array<int32_t, 256> byte_ids_{};      // Of the symbols that are one byte of text.
  std::array<int32_t, 256> fallback_ids_{};  // Of <0x00> to <0xFF>.
  int32_t unknown_id_ = kNone;
  // Set for two bytes if no merge joins a character that ends with the first to one that starts with the second. A word
  // cut at such seams has the same ids, and Llama 2's, which is a whole text, falls into parts that the cache can hold.
  std::bitset<1 << 16> seams_;
  uint64_t serial_;  // Tells the threads' caches whose words they hold.
};

}  // namespace shardfit
