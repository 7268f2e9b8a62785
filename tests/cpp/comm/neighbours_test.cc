#include "comm/neighbours.h"

#include <gmock/gmock.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "comm/rendezvous.h"
#include "launch/failure.h"
#include "launch/launcher.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;

Neighbours meet(const Rendezvous& ranks) {
  return {ranks.world().rank, 0, [&](const std::string& text) { return ranks.share(text); }, 60s};
}

// As some containers do.
void forbid_reading_other_processes() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{rules.size(), rules.data()};
  SHARDFIT_ASSERT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  SHARDFIT_ASSERT(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

TEST(Neighbours, ARankThatMayNotReadOthersIsNobodysNeighbour) {
  const int status = launch_ranks({}, 3, [](const World& world, const FailRank& /*fail*/) {
    if (world.rank == 1) forbid_reading_other_processes();
    const Rendezvous ranks(world, 60s);
    const Neighbours neighbours = meet(ranks);
    SHARDFIT_ASSERT(!neighbours.has(1) && neighbours.count() == (world.rank == 1 ? 0 : 1));
    ranks.share("done");
    if (world.rank == 0) usleep(200'000);  // It serves the store.
  });
  EXPECT_EQ(status, kExitDone);
}

TEST(Neighbours, ARankThatHasEndedIsNamedInsteadOfAwaited) {
  testing::internal::CaptureStderr();
  const int status = launch_ranks({}, 2, [](const World& world, const FailRank& /*fail*/) {
    const Rendezvous ranks(world, 60s);
    Neighbours neighbours = meet(ranks);
    if (world.rank == 1) _exit(0);
    int value = 0;
    neighbours.offer(&value, {sizeof(value)});
    neighbours.read(1, {}, &value, {sizeof(value)});
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("lost touch with rank 1"));
  EXPECT_EQ(status, kExitFailed);
}

}  // namespace
}  // namespace shardfit
