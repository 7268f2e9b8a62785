#include "launch/binding.h"

#include <gmock/gmock.h>

#include "support/files.h"

namespace shardfit {
namespace {

using testing::ElementsAre;

// Numbered as some servers are: the sockets alternate, and the second hardware threads follow all the first.
TEST(Binding, ARankGetsWholeCoresOfOneNumaNode) {
  const test::TempDir system;
  std::vector<int> cpus;
  for (int cpu = 0; cpu < 8; ++cpu) {
    const std::string folder = "cpu" + std::to_string(cpu);
    system.write(folder + "/node" + std::to_string(cpu % 2), "");
    system.write(folder + "/topology/thread_siblings_list",
                 std::to_string(cpu % 4) + "," + std::to_string(cpu % 4 + 4));
    cpus.push_back(cpu);
  }
  EXPECT_THAT(share_of_cpus(cpus, 0, 2, system.path()), ElementsAre(0, 4, 2, 6));
  EXPECT_THAT(share_of_cpus(cpus, 1, 2, system.path()), ElementsAre(1, 5, 3, 7));
  EXPECT_THAT(share_of_cpus(cpus, 1, 4, system.path()), ElementsAre(2, 6));
}

TEST(Binding, WithoutATopologyTheProcessorsAreDealtInOrder) {
  const std::vector cpus{2, 3, 5, 8, 9};
  EXPECT_THAT(share_of_cpus(cpus, 0, 2, "/nonexistent"), ElementsAre(2, 3));
  EXPECT_THAT(share_of_cpus(cpus, 1, 2, "/nonexistent"), ElementsAre(5, 8, 9));
}

}  // namespace
}  // namespace shardfit
