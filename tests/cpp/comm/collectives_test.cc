// Real processes, over every mix of shared memory and Gloo.
#include <ATen/ops/from_blob.h>
#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <random>

#include "comm/rendezvous.h"
#include "comm/teams.h"
#include "launch/failure.h"
#include "launch/launcher.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;

// Whole numbers, so that every order of summing gives the same result.
std::vector<float> values_of(int rank, int round, int64_t count) {
  std::minstd_rand random(1 + rank + 100 * round);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 65536);
  return values;
}

Tensor view(std::vector<float>& values) { return at::from_blob(values.data(), {std::ssize(values)}, at::kFloat); }

void require(bool condition, const char* promise) {
  if (!condition) throw RunError(promise);
}

void check_round(Collectives& ranks, int round, int64_t shard) {
  const int64_t count = shard * ranks.size();
  std::vector<float> sums(count);
  std::vector<float> gathered(count);
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const std::vector<float> values = values_of(rank, round, count);
    for (int64_t i = 0; i < count; ++i) sums[i] += values[i];
    std::copy_n(values.begin() + rank * shard, shard, gathered.begin() + rank * shard);
  }

  std::vector<float> own = values_of(ranks.rank(), round, count);
  ranks.all_gather(view(own));
  require(own == gathered, "all_gather gives every rank's shard");
  std::ranges::fill(own, -1);  // A slower rank must not see this.

  own = values_of(ranks.rank(), round, count);
  std::vector<float> scratch(shard);
  ranks.reduce_scatter(view(own), view(scratch));
  const int64_t start = ranks.rank() * shard;
  require(std::equal(&own[start], &own[start] + shard, &sums[start]), "reduce_scatter gives the sum");

  own = values_of(ranks.rank(), round, count);
  ranks.all_reduce(view(own), view(scratch));
  require(own == sums, "all_reduce gives every rank the sum");
  std::ranges::fill(own, -1);
}

// Each rank's node. On node -1, sharing is switched off.
class Layout : public testing::TestWithParam<std::vector<int>> {};

TEST_P(Layout, CollectivesGiveWhatOneProcessComputes) {
  const std::vector<int>& nodes = GetParam();
  const int status = launch_ranks({}, static_cast<int>(nodes.size()), [&](World world, const FailRank& /*fail*/) {
    world.node = std::max(nodes[world.rank], 0);
    if (nodes[world.rank] < 0) setenv("SHARDFIT_SHARED_MEMORY", "0", 1);
    const Rendezvous rendezvous(world, 60s);
    const std::unique_ptr<Collectives> ranks = connect_cpus(rendezvous);
    std::minstd_rand delays(world.rank + 1);
    int round = 0;
    for (const int64_t shard : {1, 7, 32767, 32768, 32769, 70001}) check_round(*ranks, round++, shard);
    while (round < 40) {
      if (delays() % 4 == 0) usleep(delays() % 1000);
      check_round(*ranks, round++, 64);
    }
  });
  EXPECT_EQ(status, kExitDone);
}

// Pairs of consecutive ranks share memory only if every pair can.
TEST(Teams, ShardGroupsAndReplicasEachKeepToThemselves) {
  constexpr int64_t kShard = 70001;
  constexpr int64_t kPart = 2 * kShard * sizeof(float);
  for (const std::vector<int>& nodes : {std::vector{0, 0, 1, 1, 1, 1}, std::vector{0, 0, 0, 1}}) {
    const int status = launch_ranks({}, static_cast<int>(nodes.size()), [&](World world, const FailRank& /*fail*/) {
      world.node = nodes[world.rank];
      const Rendezvous rendezvous(world, 60s);
      const std::unique_ptr<Collectives> all = connect_cpus(rendezvous);
      const Teams teams(*all, 2);
      Collectives& pair = teams.shard_group();
      require(pair.rank() == world.rank % 2 && teams.replicas().rank() == world.rank / 2, "ranks count within a team");

      const Range own = Range{0, kPart}.shifted(kPart * pair.rank());
      const Tensor shared = pair.share_memory({2 * kPart}, {own});
      require(shared.defined() == (world.size == 6), "all teams share memory, or none");
      for (int round = 0; round < 3; ++round) {  // Each team has values of its own.
        check_round(pair, 10 * round + world.rank / 2, kShard);
        check_round(teams.replicas(), 10 * round + 5 + world.rank % 2, 64);
        check_round(*all, round, 7);
      }
      if (!shared.defined()) return;
      slice(shared, own).fill_(world.rank);
      pair.all_gather(shared);
      require(pair.shard(shared, 1 - pair.rank()).eq(world.rank ^ 1).all().item<bool>(),
              "each sees what the other wrote");
    });
    EXPECT_EQ(status, kExitDone);
  }
}

// Whether or not they share memory under `restriction`, the ranks gather what each has written.
void expect_sharing(bool expected, int count, const std::function<void(int rank)>& restriction) {
  constexpr int64_t kPart = mib(3).count;
  const int status = launch_ranks({}, count, [&](const World& world, const FailRank& /*fail*/) {
    const Rendezvous rendezvous(world, 60s);
    const std::unique_ptr<Collectives> ranks = connect_cpus(rendezvous);
    restriction(world.rank);
    const Range own = Range{0, kPart}.shifted(kPart * world.rank);
    const Tensor shared = ranks->share_memory({kPart * count}, {own});
    require(shared.defined() == expected, "all ranks share memory as expected");
    check_round(*ranks, 0, 7);
    if (!shared.defined()) return;
    std::fill_n(shared.data_ptr<std::uint8_t>() + own.begin, kPart, world.rank + 1);
    ranks->all_gather(shared);
    for (int64_t i = 0; i < shared.numel(); i += 4096) {
      require(shared.const_data_ptr<std::uint8_t>()[i] == i / kPart + 1, "each sees what the others wrote");
    }
  });
  EXPECT_EQ(status, kExitDone);
}

TEST(SharedMemory, WithoutHugePagesIsOnlyForAFewRanks) {
  const auto no_huge_pages = [](int /*rank*/) { prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); };
  expect_sharing(true, 2, no_huge_pages);
  expect_sharing(false, 9, no_huge_pages);
}

TEST(SharedMemory, IsGivenUpByAllIfTheSystemRefusesOne) {
  const auto limit_on = [](int limited, auto resource) {
    return [=](int rank) {
      std::signal(SIGXFSZ, SIG_IGN);
      const rlimit tiny{2, 2};  // Bytes of a file, or open files. With no file at all, poll() would fail too.
      if (rank == limited) setrlimit(resource, &tiny);
    };
  };
  expect_sharing(false, 2, limit_on(0, RLIMIT_FSIZE));
  expect_sharing(false, 2, limit_on(1, RLIMIT_NOFILE));
}

INSTANTIATE_TEST_SUITE_P(Collectives, Layout,
                         testing::Values(std::vector{0, 0}, std::vector{0, 0, 0}, std::vector{-1, -1, -1},
                                         std::vector{0, 0, 1, 1}, std::vector{0, 1, 0, -1, 0}));

}  // namespace
}  // namespace shardfit
