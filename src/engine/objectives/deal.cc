#include "objectives/deal.h"

#include <algorithm>
#include <numeric>

namespace shardfit {

Deal::Deal(RowsInPlay rows_to_deal, const ModelContext& model, int rank, int ranks, int64_t turn)
    : rows(std::move(rows_to_deal)), rank_tokens(ranks), first_target(rows.list.size()) {
  const RowCost& cost = model.layout.cost;
  std::vector<RowSize> sizes;
  for (const int64_t row : rows.list) {
    const RowSize size = sizes.emplace_back(rows.from.sizes()[row]);
    flops += cost.of(size);
    const auto [shared, second] = rows.from.fork(row);
    if (second == 0) continue;  // Otherwise the two sequences do not see each other.
    flops += cost.attention({second}) + cost.attention({size.tokens - second + shared}) - cost.attention({shared}) -
             cost.attention(size);
  }
  RowList places(sizes.size());
  std::iota(places.begin(), places.end(), 0);
  std::vector<RowList> shares = deal_rows(sizes, places, ranks, cost);
  std::rotate(shares.begin(), shares.begin() + turn % ranks, shares.end());
  const std::vector<std::vector<SweepRows>> all = pack_sweeps(sizes, shares, model.limits, cost);

  own = all[rank];
  targets_of.resize(own.size());
  for (int64_t sweep = 0; sweep < sweeps(); ++sweep) {
    for (int each = 0; each < ranks; ++each) {
      const int64_t begin = targets;
      for (const RowList& pass : all[each][sweep]) {
        for (const int64_t place : pass) {
          first_target[place] = targets;
          targets += sizes[place].targets;
          rank_tokens[each] += sizes[place].tokens;
        }
      }
      targets_of[sweep].push_back({begin, targets});
    }
  }
}

}  // namespace shardfit
