#include "tokenizer/bpe.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace shardfit {

Bpe::Bpe(Vocabulary vocabulary, const StringList& merges, const BpeOptions& options, const std::string& source)
    : vocabulary_(std::move(vocabulary)),
      merges_(std::bit_ceil(merges.size() + 1)),
      fuse_unknown_(options.fuse_unknown),
      ignore_merges_(options.ignore_merges) {
  const auto lacking = [&source](std::string_view place, std::string_view token) {
    return UserError(fmt::format("{}: {} needs the token {}, which model.vocab lacks. Restore the model's own file.",
                                 source, place, in_quotes(token)));
  };

  std::string joined;
  for (int32_t rank = 0; rank < std::ssize(merges) / 2; ++rank) {
    const auto id_of = [&](std::string_view token) {
      const std::optional<int32_t> id = vocabulary_.id_of(token);
      if (!id) throw lacking(fmt::format("model.merges[{}]", rank), token);
      return *id;
    };
    joined = merges[2 * rank];
    joined += merges[2 * rank + 1];
    const Merge merge{id_of(merges[2 * rank]), id_of(merges[2 * rank + 1]), rank, id_of(joined)};
    merges_[slot_of(merge.left, merge.right)] = merge;
  }

  for (int byte = 0; byte < 256; ++byte) {
    std::string spelling;
    append_spelling(std::string(1, static_cast<char>(byte)), spelling);
    byte_ids_[byte] = vocabulary_.id_of(spelling).value_or(kNone);
    if (byte_ids_[byte] == kNone && options.unknown) {
      unknown_id_ = vocabulary_.id_of(*options.unknown).value_or(kNone);
      if (unknown_id_ == kNone) throw lacking("model.unk_token", *options.unknown);
    }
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

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<int32_t>& ids) const {
  if (ignore_merges_) {
    scratch.spelling_.clear();
    append_spelling(word, scratch.spelling_);
    if (const std::optional<int32_t> id = vocabulary_.id_of(scratch.spelling_)) {
      ids.push_back(*id);
      return;
    }
  }

  auto& symbols = scratch.symbols_;
  symbols.clear();
  bool after_unknown = false;
  for (const char byte : word) {
    const int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
    const bool dropped = id == kNone && (unknown_id_ == kNone || (fuse_unknown_ && after_unknown));
    after_unknown = id == kNone;
    if (dropped) continue;
    const auto at = static_cast<int32_t>(symbols.size());
    symbols.push_back({id == kNone ? unknown_id_ : id, at - 1, at + 1, kNone, kNone});
  }
  if (symbols.empty()) return;
  symbols.back().next = kNone;

  merge_all(scratch);
  for (int32_t at = 0; at != kNone; at = symbols[at].next) ids.push_back(symbols[at].id);
}

// Lowest rank first, and leftmost among equals.
void Bpe::merge_all(Scratch& scratch) const {
  auto& symbols = scratch.symbols_;
  auto& heap = scratch.heap_;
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
