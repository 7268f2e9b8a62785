// The ids of the short words that one thread met lately. It takes 1 MiB: a word replaces the one that had its slot.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace shardfit {

class WordCache {
 public:
  // Appends the ids of the non-empty `word`; if they are not here, `encode` appends them. `model` is not 0, and is
  // never used again for another model.
  template <class Encode>
  void append(uint64_t model, std::string_view word, std::vector<int32_t>& ids, const Encode& encode) {
    if (word.size() > kMaxBytes) return encode();
    if (model != model_) {
      entries_.assign(kSlots, {});
      model_ = model;
    }
    Entry& entry = entries_[std::hash<std::string_view>()(word) % kSlots];
    if (word == std::string_view(entry.bytes.data(), entry.size)) {
      for (int i = 0; i < entry.count; ++i) ids.push_back(entry.ids[i]);
      return;
    }
    const auto before = std::ssize(ids);
    encode();
    if (std::ssize(ids) - before > std::ssize(entry.ids)) return;
    entry.size = static_cast<uint8_t>(word.size());
    entry.count = static_cast<uint8_t>(std::ssize(ids) - before);
    std::ranges::copy(word, entry.bytes.begin());
    std::copy(ids.begin() + before, ids.end(), entry.ids.begin());
  }

 private:
  static constexpr std::size_t kSlots = 1 << 15;
  static constexpr std::size_t kMaxBytes = 18;

  struct alignas(32) Entry {
    std::array<int32_t, 3> ids{};
    uint8_t count = 0;
    uint8_t size = 0;
    std::array<char, kMaxBytes> bytes{};
  };

  std::vector<Entry> entries_;
  uint64_t model_ = 0;
};

}  // namespace shardfit
