#include "dataset/packing.h"

#include <algorithm>
#include <functional>
#include <map>
#include <queue>

#include "base/error.h"

namespace shardfit {

void pack_as_llama_factory(std::span<const int32_t> lengths, int64_t first, int64_t capacity, Examples& packs) {
  std::multimap<int64_t, int64_t> waiting;  // Of equal lengths, the latest row is taken first.
  for (const int32_t length : lengths) {
    SHARDFIT_ASSERT(length <= capacity);
    waiting.emplace(length, first++);
  }
  if (packs.starts.empty()) packs.starts = {0};
  while (!waiting.empty()) {
    int64_t room = capacity;
    for (auto row = waiting.upper_bound(room); row != waiting.begin(); row = waiting.upper_bound(room)) {
      --row;
      room -= row->first;
      packs.rows.push_back(row->second);
      waiting.erase(row);
    }
    packs.starts.push_back(std::ssize(packs.rows));
  }
}

Examples pack_as_swift(std::span<const int32_t> lengths, int64_t capacity) {
  using Load = std::pair<int64_t, std::size_t>;  // Tokens, and the pack.
  Examples packs{.starts = {0}};
  RowList waiting;
  for (int64_t next = 0; next < std::ssize(lengths);) {
    const int64_t end = std::min(next + kRowsPackedTogether, std::ssize(lengths));
    while (next < end) waiting.push_back(next++);
    std::ranges::stable_sort(waiting, std::greater(), [&](int64_t row) { return lengths[row]; });

    std::vector<RowList> open;
    std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
    for (const int64_t row : waiting) {
      Load load{0, open.size()};
      if (!loads.empty() && loads.top().first + lengths[row] <= capacity) {
        load = loads.top();
        loads.pop();
      } else {
        open.emplace_back();
      }
      open[load.second].push_back(row);
      loads.emplace(load.first + lengths[row], load.second);
    }
    if (next < std::ssize(lengths)) {
      waiting = std::move(open.back());
      open.pop_back();
    }
    for (const RowList& pack : open) {
      packs.rows.insert(packs.rows.end(), pack.begin(), pack.end());
      packs.starts.push_back(std::ssize(packs.rows));
    }
  }
  return packs;
}

}  // namespace shardfit
