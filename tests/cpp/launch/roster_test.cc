#include "launch/roster.h"

#include <gtest/gtest.h>

#include <vector>

namespace shardfit {
namespace {

using namespace std::chrono_literals;
using Kind = Roster::Finding::Kind;

constexpr Patience kPatience{.silence = 60s, .work = 600s};

struct Outcome {
  int second = 0;
  Kind kind = Kind::kSlow;
  int rank = 0;

  friend bool operator==(const Outcome&, const Outcome&) = default;
};

// What is found, up to the first failure, while the ranks repeat these pulses. One without a pulse falls silent.
std::vector<Outcome> observe(Roster& roster, const std::vector<std::optional<Pulse>>& pulses, int seconds) {
  std::vector<Outcome> outcomes;
  for (int second = 1; second <= seconds; ++second) {
    for (int rank = 0; rank < std::ssize(pulses); ++rank) {
      if (const auto& pulse = pulses[rank]) roster.hear(rank, *pulse);
    }
    const auto finding = roster.advance(1s);
    if (finding) outcomes.push_back({second, finding->kind, finding->rank});
    if (finding && finding->kind != Kind::kSlow) break;
  }
  return outcomes;
}

TEST(Roster, ASilentRankIsNamedAndNotTheOneThatWaitsForIt) {
  Roster roster(3, kPatience);
  roster.hear(2, {7, true});
  EXPECT_EQ(observe(roster, {Pulse{8, true}, Pulse{7, true}, {}}, 999), (std::vector<Outcome>{{60, Kind::kSilent, 2}}));
}

TEST(Roster, ARankThatIsBehindAndIdleIsStuck) {
  Roster roster(2, kPatience);
  EXPECT_EQ(observe(roster, {Pulse{8, true}, Pulse{7, true}}, 999), (std::vector<Outcome>{{61, Kind::kStuck, 1}}));
}

TEST(Roster, ARankAtWorkIsMentionedOnceAndGivenTheWholeTimeout) {
  Roster roster(3, kPatience);
  EXPECT_EQ(observe(roster, {Pulse{7, true}, Pulse{8, true}, Pulse{7, false}}, 999),
            (std::vector<Outcome>{{121, Kind::kSlow, 2}, {601, Kind::kTooSlow, 2}}));
}

TEST(Roster, ARankThatStaysBehindButMovesIsLeftAlone) {
  Roster roster(2, kPatience);
  for (int round = 0; round < 50; ++round) {
    EXPECT_TRUE(observe(roster, {Pulse{round + 1, true}, Pulse{round, true}}, 50).empty());
  }
}

TEST(Roster, NobodyIsBehindWhileARankIsStillReadingItsData) {
  Roster roster(3, kPatience);
  EXPECT_TRUE(observe(roster, {Pulse{0, true}, Pulse{1, true}}, 999).empty());
}

TEST(Roster, TimeInWhichTheObserverWasSuspendedDoesNotCount) {
  Roster roster(2, kPatience);
  roster.hear(1, {});
  EXPECT_FALSE(roster.advance(24h));
}

}  // namespace
}  // namespace shardfit
