#include "cuda/nearby_cores.h"

#include <gmock/gmock.h>

#include <thread>

#include "support/files.h"

namespace shardfit {
namespace {

// Those that a thread which starts now may use, as do the threads that first touch an arena.
std::vector<int> cpus_of_a_new_thread() {
  cpu_set_t mask{};
  std::thread([&] { sched_getaffinity(0, sizeof(mask), &mask); }).join();
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

TEST(NearbyCores, AreReadFromTheCardsFolder) {
  const test::TempDir devices;
  std::filesystem::create_directory(devices.path() / "0000:3b:00.0");
  devices.write("0000:3b:00.0/local_cpulist", "2-4,9,48-49\n");
  EXPECT_THAT(cpus_near("0000:3B:00.0", devices.path()), testing::ElementsAre(2, 3, 4, 9, 48, 49));
  EXPECT_THAT(cpus_near("0000:5E:00.0", devices.path()), testing::IsEmpty());
}

TEST(NearbyCores, BindNewThreadsForAWhileAndOnlyWithinWhatIsAllowed) {
  const std::vector<int> allowed = cpus_of_a_new_thread();
  {
    const OnCpus bound({allowed.back(), CPU_SETSIZE - 1});
    EXPECT_THAT(cpus_of_a_new_thread(), testing::ElementsAre(allowed.back()));
  }
  EXPECT_EQ(cpus_of_a_new_thread(), allowed);
}

TEST(NearbyCores, BindNothingIfTheyAreTooFewOrUnknown) {
  const std::vector<int> allowed = cpus_of_a_new_thread();
  const OnCpus too_few({allowed.back()}, 2);
  const OnCpus unknown({});
  EXPECT_EQ(cpus_of_a_new_thread(), allowed);
}

}  // namespace
}  // namespace shardfit
