#include "launch/activity.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <fstream>
#include <string>
#include <utility>

#include "base/files.h"

namespace shardfit {
namespace {

constexpr int kIdlePercent = 2;  // Of one core: the threads of Gloo and NCCL wake on timers.

constexpr std::array kWaits{
    SYS_futex,    SYS_ppoll,     SYS_pselect6,        SYS_epoll_pwait,
    SYS_recvfrom, SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall,
#ifdef SYS_poll
    SYS_poll,     SYS_select,    SYS_epoll_wait,      SYS_pause,
#endif
};

std::chrono::nanoseconds time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

bool sleeps(const Path& thread) {
  int call = -1;  // The file says "running" otherwise.
  return std::ifstream(thread / "syscall") >> call && std::ranges::count(kWaits, call) > 0;
}

}  // namespace

bool IdleProbe::idle() {
  const auto now = std::chrono::steady_clock::now();
  const auto used = time_on(CLOCK_PROCESS_CPUTIME_ID) - time_on(CLOCK_THREAD_CPUTIME_ID);
  const auto worked = used - std::exchange(used_, used);
  const auto passed = now - std::exchange(asked_, now);
  if (worked * 100 > passed * kIdlePercent) return false;

  const std::string self = std::to_string(gettid());
  std::error_code error;
  for (std::filesystem::directory_iterator thread("/proc/self/task", error), end; thread != end;
       thread.increment(error)) {
    if (thread->path().filename() != self && !sleeps(thread->path())) return false;
  }
  return !error;
}

}  // namespace shardfit
