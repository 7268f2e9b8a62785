// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/vocabulary.h"

namespace shardfit {

struct BpeOptions {
  bool ignore_merges = false;          // A word that is a token stays whole.
  std::optional<std::string> unknown;  // Stands for a byte that has no token. Without it, the byte is dropped.
  bool fuse_unknown = false;           // One unknown token for a run of such bytes.
};

class Bpe {
 public:
  // One thread's working memory, kept from word to word.
  class Scratch {
    friend class Bpe;
    struct Symbol {
      int32_t id, previous, next;
      int32_t rank, merged;  // Of the merge with the next symbol.
    };
    std::vector<Symbol> symbols_;  // A linked list, indexed by first position.
    std::vector<uint64_t> heap_;   // Rank, then position. An entry is stale if its symbol now has another rank.
    std::string spelling_;
  };

  // `merges` holds the left and the right token of each merge in turn, lowest rank first. Throws UserError, naming
  // `source`, for a token that the vocabulary lacks.
  Bpe(Vocabulary vocabulary, const StringList& merges, const BpeOptions& options, const std::string& source);

  // Appends the ids of `word`, which has fewer than 2^31 bytes. Takes O(n log n).
  void encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr int32_t kNone = -1;

  struct Merge {
    int32_t left = kNone, right = kNone, rank = kNone, merged = kNone;
  };

  std::size_t slot_of(int32_t left, int32_t right) const;  // Where that merge is, or would go.
  void merge_all(Scratch& scratch) const;

  Vocabulary vocabulary_;
  std::vector<Merge> merges_;  // By open addressing. At most half full.
  std::array<int32_t, 256> byte_ids_{};
  int32_t unknown_id_ = kNone;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace shardfit
