#include "dataset/dealing.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <numeric>

namespace shardfit {
namespace {

using testing::ElementsAre;

int32_t between(int32_t least, int32_t most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

std::vector<RowSize> random_sizes() {
  std::vector<RowSize> sizes(between(0, 120));
  for (RowSize& size : sizes) {
    size.tokens = between(1, 100);
    size.targets = between(0, size.tokens);
  }
  return sizes;
}

RowCost random_cost() { return {1, between(0, 3) / 2.0, between(0, 2) / 64.0}; }

RowList all_rows(const std::vector<RowSize>& sizes) {
  RowList rows(sizes.size());
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

RowList merged(const std::vector<RowList>& lists) {
  RowList rows;
  for (const RowList& list : lists) rows.insert(rows.end(), list.begin(), list.end());
  std::ranges::sort(rows);
  return rows;
}

double sum(const std::vector<RowSize>& sizes, const RowList& rows, const RowCost& cost = {}) {
  double total = 0;
  for (const int64_t row : rows) total += cost.of(sizes[row]);
  return total;
}

bool fits_one_sweep(const std::vector<RowSize>& sizes, const RowList& rows, const SweepLimits& limits) {
  return sum(sizes, rows) <= limits.tokens && sum(sizes, rows, {0, 1}) <= limits.targets &&
         std::ssize(rows) <= limits.rows;
}

RC_GTEST_PROP(Dealing, GivesEveryRowOnceAndNoRankCouldShedOne, ()) {
  const std::vector<RowSize> sizes = random_sizes();
  const RowCost cost = random_cost();
  const int ranks = between(1, 9);
  const std::vector<RowList> shares = deal_rows(sizes, all_rows(sizes), ranks, cost);
  RC_ASSERT(std::ssize(shares) == ranks);
  RC_ASSERT(merged(shares) == all_rows(sizes));
  const auto [least, most] =
      std::ranges::minmax(shares, {}, [&](const RowList& rows) { return sum(sizes, rows, cost); });
  for (const int64_t row : most) RC_ASSERT(sum(sizes, least, cost) + cost.of(sizes[row]) >= sum(sizes, most, cost));
}

RC_GTEST_PROP(Packing, KeepsEveryRowAndEveryLimit, ()) {
  const std::vector<RowSize> sizes = random_sizes();
  const RowCost cost = random_cost();
  SweepLimits limits{between(100, 900), between(100, 500), between(1, 30)};
  limits.pass_tokens = between(100, limits.tokens);
  const std::vector<RowList> shares = deal_rows(sizes, all_rows(sizes), between(1, 5), cost);
  const auto packed = pack_sweeps(sizes, shares, limits, cost);
  RC_ASSERT(packed.size() == shares.size());
  for (std::size_t rank = 0; rank < shares.size(); ++rank) {
    RC_ASSERT(packed[rank].size() == packed[0].size());
    std::vector<RowList> sweeps;
    for (const SweepRows& sweep : packed[rank]) {
      for (const RowList& pass : sweep) RC_ASSERT(!pass.empty() && sum(sizes, pass) <= limits.pass_tokens);
      sweeps.push_back(merged(sweep));
      RC_ASSERT(fits_one_sweep(sizes, sweeps.back(), limits));
    }
    RC_ASSERT(merged(sweeps) == merged({shares[rank]}));
  }
}

RC_GTEST_PROP(Packing, TakesOneSweepWhenEveryShareJustFits, ()) {
  const std::vector<RowSize> sizes = random_sizes();
  const RowCost cost = random_cost();
  const std::vector<RowList> shares = deal_rows(sizes, all_rows(sizes), between(1, 5), cost);
  SweepLimits limits;
  for (const RowList& share : shares) {
    limits.tokens = std::max<int64_t>(limits.tokens, sum(sizes, share));
    limits.targets = std::max<int64_t>(limits.targets, sum(sizes, share, {0, 1}));
    limits.rows = std::max(limits.rows, std::ssize(share));
  }
  limits.pass_tokens = std::min<int64_t>(limits.tokens, 100);
  for (const auto& sweeps : pack_sweeps(sizes, shares, limits, cost)) RC_ASSERT(sweeps.size() == 1U);
}

TEST(Dealing, ImprovesOnTheGreedyDeal) {
  const std::vector<RowSize> sizes = {{3}, {3}, {2}, {2}, {2}};  // Longest first gives 7 and 5.
  for (const RowList& share : deal_rows(sizes, all_rows(sizes), 2, {})) EXPECT_EQ(sum(sizes, share), 6);
}

TEST(Packing, SpreadsALightRankOverAllSweepsAndEvensOutPasses) {
  const std::vector<RowSize> sizes(18, {10, 1});
  const auto packed = pack_sweeps(sizes, {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, {12, 13, 14, 15}, {}},
                                  {.tokens = 100, .targets = 100, .rows = 100, .pass_tokens = 50}, {});
  const auto of = [](int rows) { return testing::SizeIs(rows); };
  EXPECT_THAT(packed[0], ElementsAre(ElementsAre(of(3), of(3)), ElementsAre(of(3), of(3))));
  EXPECT_THAT(packed[1], ElementsAre(ElementsAre(of(2)), ElementsAre(of(2))));
  EXPECT_THAT(packed[2], ElementsAre(of(0), of(0)));
}

}  // namespace
}  // namespace shardfit
