#include "dataset/dealing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <optional>
#include <queue>
#include <set>
#include <tuple>

#include "base/error.h"

namespace shardfit {
namespace {

// Ranks, sweeps and passes are all bins of rows. A search looks at no more than kProbes bins, and evening out looks
// at no more than kLooksPerRow candidates for each row, which keeps everything near n log n.
constexpr int kProbes = 16;
constexpr int64_t kLooksPerRow = 64;
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

struct Load {
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t rows = 0;
  int64_t patches = 0;

  Load operator+(Load other) const {
    return {tokens + other.tokens, targets + other.targets, rows + other.rows, patches + other.patches};
  }
  Load operator-(Load other) const {
    return {tokens - other.tokens, targets - other.targets, rows - other.rows, patches - other.patches};
  }
  bool within(Load limit) const {
    return tokens <= limit.tokens && targets <= limit.targets && rows <= limit.rows && patches <= limit.patches;
  }
};

// A row, or with its default values the absence of one.
struct Item {
  double cost = 0;
  Load load;
  int64_t row = -1;
};
using Items = std::vector<Item>;  // Always ordered by costlier().

bool costlier(const Item& a, const Item& b) {
  return std::tie(b.cost, b.load.tokens, a.row) < std::tie(a.cost, a.load.tokens, b.row);
}

struct Bin {
  Items items;
  Load load;
  double cost = 0;

  void add(const Item& item) {
    if (item.load.rows == 0) return;
    items.insert(std::ranges::upper_bound(items, item, costlier), item);
    load = load + item.load;
    cost += item.cost;
  }
  void remove(const Item& item) {
    if (item.load.rows == 0) return;
    items.erase(std::ranges::lower_bound(items, item, costlier));
    load = load - item.load;
    cost -= item.cost;
  }
};
using Bins = std::vector<Bin>;

Items items_of(std::span<const RowSize> sizes, const RowList& rows, const RowCost& cost) {
  Items items;
  items.reserve(rows.size());
  for (const int64_t row : rows) {
    SHARDFIT_ASSERT(row >= 0 && row < std::ssize(sizes));
    items.push_back({cost.of(sizes[row]), {sizes[row].tokens, sizes[row].targets, 1, sizes[row].patches}, row});
  }
  std::ranges::sort(items, costlier);
  return items;
}

std::vector<RowList> rows_of(const Bins& bins) {
  std::vector<RowList> lists(bins.size());
  for (std::size_t bin = 0; bin < bins.size(); ++bin) {
    lists[bin].reserve(bins[bin].items.size());
    for (const Item& item : bins[bin].items) lists[bin].push_back(item.row);
  }
  return lists;
}

// Longest processing time first: each item goes to the cheapest bin with room. Empty if one finds none.
std::optional<Bins> spread(const Items& items, int64_t count, Load limit) {
  using Entry = std::pair<double, int64_t>;  // Cost and index of a bin.
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> cheapest;
  for (int64_t bin = 0; bin < count; ++bin) cheapest.emplace(0, bin);
  Bins bins(count);
  std::vector<int64_t> probed;
  for (const Item& item : items) {
    probed.clear();
    do {
      if (cheapest.empty() || probed.size() == kProbes) return std::nullopt;
      probed.push_back(cheapest.top().second);
      cheapest.pop();
    } while (!(bins[probed.back()].load + item.load).within(limit));
    bins[probed.back()].add(item);
    for (const int64_t bin : probed) {
      if (bins[bin].load.rows < limit.rows) cheapest.emplace(bins[bin].cost, bin);
    }
  }
  return bins;
}

// Best fit: each item goes to the bin that it leaves with the fewest free tokens, or to a new one.
Bins pack_tightly(const Items& items, Load limit) {
  Bins bins;
  std::set<std::pair<int64_t, int64_t>> open;  // Free tokens and index of a bin.
  for (const Item& item : items) {
    int64_t chosen = std::ssize(bins);
    auto entry = open.lower_bound({item.load.tokens, 0});
    for (int probe = 0; probe < kProbes && entry != open.end(); ++probe, ++entry) {
      if (!(bins[entry->second].load + item.load).within(limit)) continue;
      chosen = entry->second;
      open.erase(entry);
      break;
    }
    if (chosen == std::ssize(bins)) bins.emplace_back();
    Bin& bin = bins[chosen];
    bin.add(item);
    if (bin.load.rows < limit.rows) open.emplace(limit.tokens - bin.load.tokens, chosen);
  }
  return bins;
}

// As few bins as either way of packing reaches. Best fit wins when tokens are scarce, spreading when rows or targets
// are.
Bins pack_fewest(const Items& items, Load limit) {
  Load total;
  for (const Item& item : items) {
    SHARDFIT_ASSERT(item.load.within(limit));
    total = total + item.load;
  }
  if (items.empty()) return {};
  const auto bins_for = [](int64_t amount, int64_t room) { return amount == 0 ? 1 : (amount - 1) / room + 1; };
  int64_t low = std::max({bins_for(total.tokens, limit.tokens), bins_for(total.targets, limit.targets),
                          bins_for(total.rows, limit.rows), bins_for(total.patches, limit.patches)});
  if (std::optional<Bins> bins = spread(items, low++, limit)) return std::move(*bins);

  Bins best = pack_tightly(items, limit);
  // The first try is one below the best so far, which mostly fails and ends the search.
  for (int64_t count = std::ssize(best) - 1; low < std::ssize(best); count = (low + std::ssize(best)) / 2) {
    if (std::optional<Bins> bins = spread(items, count, limit)) {
      best = std::move(*bins);
    } else {
      low = count + 1;
    }
  }
  return best;
}

// Makes the move or swap of one item that best evens out the two bins, if any narrows their gap.
bool exchange(Bin& heavy, Bin& light, Load limit) {
  const double gap = heavy.cost - light.cost;
  double best_gap = gap - 1e-6 * heavy.cost;  // A smaller gain is not worth the search, or is only rounding.
  std::optional<std::pair<Item, Item>> best;
  const auto consider = [&](const Item& given, const Item& taken) {
    const double new_gap = std::abs(gap - 2 * (given.cost - taken.cost));
    const Load moved = given.load - taken.load;
    if (new_gap >= best_gap || !(light.load + moved).within(limit) || !(heavy.load - moved).within(limit)) return;
    best_gap = new_gap;
    best = {given, taken};
  };
  auto partner = light.items.begin();
  for (const Item& given : heavy.items) {
    while (partner != light.items.end() && partner->cost > given.cost - gap / 2) ++partner;
    consider(given, Item{});
    if (partner != light.items.end()) consider(given, *partner);
    if (partner != light.items.begin()) consider(given, *std::prev(partner));
  }
  if (!best) return false;
  heavy.remove(best->first);
  light.remove(best->second);
  heavy.add(best->second);
  light.add(best->first);
  return true;
}

// Relieves the costliest bin by exchanges with the cheapest ones. A bin that cannot be relieved is settled.
void even_out(Bins& bins, Load limit) {
  std::set<std::pair<double, int64_t>> unsettled;  // Cost and index of a bin.
  int64_t looks_left = 0;
  for (int64_t bin = 0; bin < std::ssize(bins); ++bin) {
    unsettled.emplace(bins[bin].cost, bin);
    looks_left += kLooksPerRow * bins[bin].load.rows;
  }
  while (unsettled.size() > 1 && looks_left > 0) {
    const int64_t heavy = unsettled.extract(std::prev(unsettled.end())).value().second;
    if (bins[heavy].load.rows < 2) continue;
    auto entry = unsettled.begin();
    for (int probe = 0; probe < kProbes && entry != unsettled.end(); ++probe, ++entry) {
      const int64_t light = entry->second;
      looks_left -= bins[heavy].load.rows + bins[light].load.rows;
      if (!exchange(bins[heavy], bins[light], limit)) continue;
      unsettled.erase(entry);
      unsettled.emplace(bins[heavy].cost, heavy);
      unsettled.emplace(bins[light].cost, light);
      break;
    }
  }
}

SweepRows pack_passes(const Items& sweep, int64_t pass_tokens) {
  const Load limit{pass_tokens, kUnlimited, kUnlimited, kUnlimited};
  Bins passes = pack_fewest(sweep, limit);
  even_out(passes, limit);
  std::erase_if(passes, [](const Bin& pass) { return pass.items.empty(); });
  return rows_of(passes);
}

}  // namespace

std::vector<RowList> deal_rows(std::span<const RowSize> sizes, const RowList& rows, int ranks, const RowCost& cost) {
  const Load limit{kUnlimited, kUnlimited, kUnlimited, kUnlimited};
  std::optional<Bins> shares = spread(items_of(sizes, rows, cost), ranks, limit);
  SHARDFIT_ASSERT(ranks > 0 && shares);
  even_out(*shares, limit);
  return rows_of(*shares);
}

std::vector<std::vector<SweepRows>> pack_sweeps(std::span<const RowSize> sizes, const std::vector<RowList>& shares,
                                                const SweepLimits& limits, const RowCost& cost) {
  const Load limit{limits.tokens, limits.targets, limits.rows, limits.patches > 0 ? limits.patches : kUnlimited};
  std::vector<Bins> packed;
  packed.reserve(shares.size());
  int64_t count = 1;
  for (const RowList& share : shares) {
    packed.push_back(pack_fewest(items_of(sizes, share, cost), limit));
    count = std::max(count, std::ssize(packed.back()));
  }

  std::vector<std::vector<SweepRows>> result(shares.size());
  for (std::size_t rank = 0; rank < shares.size(); ++rank) {
    Bins sweeps = std::move(packed[rank]);
    if (std::ssize(sweeps) < count) {
      if (auto wider = spread(items_of(sizes, shares[rank], cost), count, limit)) sweeps = std::move(*wider);
      sweeps.resize(count);
    }
    even_out(sweeps, limit);
    // Every rank runs its costliest sweep first, so that the long ones coincide.
    std::ranges::stable_sort(sweeps, std::greater<>(), &Bin::cost);
    result[rank].reserve(count);
    for (const Bin& sweep : sweeps) result[rank].push_back(pack_passes(sweep.items, limits.pass_tokens));
  }
  return result;
}

}  // namespace shardfit
