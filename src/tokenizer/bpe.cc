#include "tokenizer/bpe.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "tokenizer/unicode.h"
#include "tokenizer/word_cache.h"

namespace shardfit {
namespace {

std::atomic<uint64_t> models_made = 0;

// A thread keeps its working memory from word to word, unless a word was longer than this.
constexpr std::size_t kKeptSymbols = 1 << 16;

[[noreturn]] void refuse_missing(std::string_view place, std::string_view token) {
  throw UserError(fmt::format("{} needs the token {}, which the vocabulary lacks. Restore the model's own file.", place,
                              in_quotes(token)));
}

std::size_t pair_index(char first, char second) {
  return std::size_t{static_cast<uint8_t>(first)} << 8 | static_cast<uint8_t>(second);
}

}  // namespace

std::vector<Merge> listed_merges(const Vocabulary& vocabulary, const StringList& pairs, const std::string& place) {
  std::vector<Merge> merges;
  merges.reserve(pairs.size() / 2);
  std::string joined;
  for (std::size_t rank = 0; rank < pairs.size() / 2; ++rank) {
    const auto id_of = [&](std::string_view token) {
      const std::optional<int32_t> id = vocabulary.id_of(token);
      if (!id) refuse_missing(fmt::format("{}[{}]", place, rank), token);
      return *id;
    };
    joined = pairs[2 * rank];
    joined += pairs[2 * rank + 1];
    merges.push_back({id_of(pairs[2 * rank]), id_of(pairs[2 * rank + 1]), static_cast<int32_t>(rank), id_of(joined)});
  }
  return merges;
}

std::vector<Merge> merges_by_id(const Vocabulary& vocabulary) {
  std::vector<Merge> merges;
  for (int32_t id = 0; id < vocabulary.id_end(); ++id) {
    const std::string_view token = vocabulary.token_of(id).value_or("");
    for (std::size_t cut = 1; cut < token.size(); ++cut) {
      if (unicode::is_continuation(token[cut])) continue;
      const std::optional<int32_t> left = vocabulary.id_of(token.substr(0, cut));
      if (!left) continue;
      if (const auto right = vocabulary.id_of(token.substr(cut))) merges.push_back({*left, *right, id, id});
    }
  }
  return merges;
}

struct Bpe::Scratch {
  struct Symbol {
    int32_t id, previous, next;
    int32_t rank, merged;  // Of the merge with the next symbol.
  };
  std::vector<Symbol> symbols;  // A linked list, indexed by first position.
  std::vector<uint64_t> heap;   // Rank, then position. An entry is stale if its symbol now has another rank.
  std::string spelling;
};

Bpe::Bpe(Vocabulary vocabulary, const std::vector<Merge>& merges, BpeOptions options, const std::string& source)
    : vocabulary_(std::move(vocabulary)),
      options_(std::move(options)),
      merges_(std::bit_ceil(2 * merges.size() + 1)),
      serial_(++models_made) {
  for (const Merge& merge : merges) merges_[slot_of(merge.left, merge.right)] = merge;

  bool spells_all = true;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string text(1, static_cast<char>(byte));
    std::string spelling;
    append_spelling(text, spelling);
    byte_ids_[byte] = vocabulary_.id_of(options_.byte_level ? spelling : text).value_or(kNone);
    fallback_ids_[byte] = options_.byte_fallback && !options_.byte_level
                              ? vocabulary_.id_of(fmt::format("<0x{:02X}>", byte)).value_or(kNone)
                              : kNone;
    spells_all &= byte_ids_[byte] != kNone || fallback_ids_[byte] != kNone;
  }
  if (!spells_all && options_.byte_level && options_.byte_fallback) {
    throw UserError(fmt::format("{}: model asks for byte_fallback after ByteLevel, which is not supported.", source));
  }
  if (!spells_all && options_.unknown) {
    unknown_id_ = vocabulary_.id_of(*options_.unknown).value_or(kNone);
    if (unknown_id_ == kNone) refuse_missing(source + ": model.unk_token", *options_.unknown);
  }
  // Characters that are dropped or fused would bring others together across a seam.
  if (spells_all && !options_.byte_level && !options_.ignore_merges) find_seams(merges);
}

void Bpe::find_seams(const std::vector<Merge>& merges) {
  std::vector<bool> is_fallback(vocabulary_.id_end());
  for (const int32_t id : fallback_ids_) {
    if (id != kNone) is_fallback[id] = true;
  }
  std::bitset<1 << 16> joined;
  for (const Merge& merge : merges) {
    const std::string_view left = vocabulary_.token_of(merge.left).value_or("");
    const std::string_view right = vocabulary_.token_of(merge.right).value_or("");
    // These are not spelled as the text that they stand for.
    if (left.empty() || right.empty() || is_fallback[merge.left] || is_fallback[merge.right]) return;
    joined.set(pair_index(left.back(), right.front()));
  }
  for (std::size_t pair = 0; pair < joined.size(); ++pair) {
    seams_[pair] = !joined[pair] && !unicode::is_continuation(static_cast<char>(pair));
  }
}

std::size_t Bpe::slot_of(int32_t left, int32_t right) const {
  const std::size_t mask = merges_.size() - 1;
  const uint64_t key = static_cast<uint64_t>(left) * kTokenIdLimit + right;
  std::size_t slot = (key * 0x9E3779B97F4A7C15 >> 36) & mask;
  while (merges_[slot].rank != kNone && (merges_[slot].left != left || merges_[slot].right != right)) {
    slot = (slot + 1) & mask;
  }
  return slot;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  thread_local struct {
    WordCache cache;
    Scratch scratch;
  } own;
  const auto encode_part = [&](std::string_view part) {
    own.cache.append(serial_, part, ids, [&] { encode_uncached(part, own.scratch, ids); });
  };

  std::size_t begin = 0;
  if (!options_.byte_level) {
    for (std::size_t at = 1; at < word.size(); ++at) {
      if (!seams_[pair_index(word[at - 1], word[at])]) continue;
      encode_part(word.substr(begin, at - begin));
      begin = at;
    }
  }
  encode_part(word.substr(begin));
  if (word.size() > kKeptSymbols) own.scratch = {};
}

void Bpe::encode_uncached(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (options_.ignore_merges) {
    scratch.spelling.clear();
    if (options_.byte_level) append_spelling(word, scratch.spelling);
    if (const std::optional<int32_t> id = vocabulary_.id_of(options_.byte_level ? scratch.spelling : word)) {
      ids.push_back(*id);
      return;
    }
  }
  make_symbols(word, scratch);
  if (scratch.symbols.empty()) return;
  scratch.symbols.back().next = kNone;
  merge_all(scratch);
  for (int32_t at = 0; at != kNone; at = scratch.symbols[at].next) ids.push_back(scratch.symbols[at].id);
}

void Bpe::make_symbols(std::string_view word, Scratch& scratch) const {
  auto& symbols = scratch.symbols;
  symbols.clear();
  scratch.heap.clear();
  const auto add = [&symbols](int32_t id) {
    const auto at = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, at - 1, at + 1, kNone, kNone});
  };
  const auto fallback = [this](char byte) { return fallback_ids_[static_cast<uint8_t>(byte)]; };

  bool owes_unknown = false;  // As in `tokenizers`, it is written only at the next known character.
  while (!word.empty()) {
    const std::string_view unit = word.substr(0, options_.byte_level ? 1 : unicode::first_character(word).size);
    word.remove_prefix(unit.size());
    const int32_t id =
        unit.size() == 1 ? byte_ids_[static_cast<uint8_t>(unit[0])] : vocabulary_.id_of(unit).value_or(kNone);
    if (id != kNone) {
      if (std::exchange(owes_unknown, false)) add(unknown_id_);
      add(id);
    } else if (std::ranges::count(unit, kNone, fallback) == 0) {
      for (const char byte : unit) add(fallback(byte));
    } else if (unknown_id_ != kNone) {
      if (std::exchange(owes_unknown, true) && !options_.fuse_unknown) add(unknown_id_);
    }
  }
  if (owes_unknown) add(unknown_id_);
}

// Lowest rank first, and leftmost among equals.
void Bpe::merge_all(Scratch& scratch) const {
  auto& symbols = scratch.symbols;
  auto& heap = scratch.heap;
  const auto consider = [&](int32_t at) {
    Scratch::Symbol& symbol = symbols[at];
    const Merge merge = symbol.next == kNone ? Merge{} : merges_[slot_of(symbol.id, symbols[symbol.next].id)];
    symbol.rank = merge.rank;
    symbol.merged = merge.merged;
    if (merge.rank == kNone) return;
    heap.push_back(static_cast<uint64_t>(merge.rank) << 32 | static_cast<uint32_t>(at));
    std::ranges::push_heap(heap, std::greater());
  };

  for (int32_t at = 0; at < std::ssize(symbols); ++at) consider(at);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const auto rank = static_cast<int32_t>(heap.back() >> 32);
    const auto at = static_cast<int32_t>(heap.back());
    heap.pop_back();
    Scratch::Symbol& symbol = symbols[at];
    if (symbol.rank != rank) continue;

    Scratch::Symbol& absorbed = symbols[symbol.next];
    absorbed.rank = kNone;
    symbol.id = symbol.merged;
    symbol.next = absorbed.next;
    if (symbol.next != kNone) symbols[symbol.next].previous = at;
    if (symbol.previous != kNone) consider(symbol.previous);
    consider(at);
  }
}

}  // namespace shardfit
