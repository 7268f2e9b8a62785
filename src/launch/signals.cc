#include "launch/signals.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <ctime>

#include "base/text.h"

namespace shardfit {
namespace {

constexpr int kForwarded = 0x53464657;  // The value that goes with a forwarded signal.
constexpr std::int64_t kOwnEchoMilliseconds = 50;
constexpr std::int64_t kRelayedEchoMilliseconds = 1000;
constexpr std::string_view kAcknowledgement =
    "\nnote: finishing this step and saving. A second signal exits at once, without saving.\n";

// The program and the engine module each have a copy of these. Only the one that calls defer_signals() uses its own.
std::atomic<int> stop_signal = 0;
std::atomic<bool> acknowledges = false;
std::atomic<bool> save_requested = false;
std::atomic_flag counting;  // Handlers on two threads at once have one request between them.
StopCounter stops;

using Handler = void (*)(int, siginfo_t*, void*);

void handle(int signal, Handler handler) {
  struct sigaction action {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigfillset(&action.sa_mask);
  sigaction(signal, &action, nullptr);
}

void on_stop(int signal, siginfo_t* info, void* /*context*/) {
  if (stop_signal.exchange(signal) == 0 && acknowledges) {
    const int saved = errno;
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kAcknowledgement.data(), kAcknowledgement.size());
    errno = saved;
  }
  if (info->si_code == SI_QUEUE && info->si_value.sival_int == kForwarded) return;
  if (counting.test_and_set()) return;
  if (stops.is_second(*info)) die_of(signal);
  counting.clear();
}

}  // namespace

std::vector<int> stop_signals() {
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) return {SIGINT, SIGTERM};
  return {SIGINT, SIGTERM, SIGHUP};
}

void exit_on_signals() {
  // A handler, because the first process of a container is deaf to signals that have none.
  for (const int signal : stop_signals()) handle(signal, [](int number, siginfo_t*, void*) { die_of(number); });
  std::signal(SIGUSR1, SIG_IGN);
  // Not under any parent: a shell may well leave before the ranks that were started from it.
  if (environment("TORCHELASTIC_RUN_ID")) prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void defer_signals() {
  for (const int signal : stop_signals()) handle(signal, on_stop);
  handle(SIGUSR1, [](int, siginfo_t*, void*) { save_requested = true; });
}

Requests take_requests() { return {.stop = stop_signal != 0, .save = save_requested.exchange(false)}; }

void acknowledge_signals() { acknowledges = true; }

int status_after_stop() { return status_after(stop_signal != 0 ? stop_signal.load() : SIGTERM); }

void forward_signal(pid_t rank, int signal) { sigqueue(rank, signal, {.sival_int = kForwarded}); }

bool StopCounter::is_second(pid_t sender, std::int64_t milliseconds) {
  if (!first_) {
    first_ = {sender, milliseconds};
    return false;
  }
  const std::int64_t since = milliseconds - first_->milliseconds;
  return since >= (sender == first_->sender ? kOwnEchoMilliseconds : kRelayedEchoMilliseconds);
}

bool StopCounter::is_second(const siginfo_t& signal) {
  if (signal.si_signo == SIGHUP) return false;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return is_second(signal.si_code == SI_KERNEL ? 0 : signal.si_pid, now.tv_sec * 1000 + now.tv_nsec / 1'000'000);
}

void die_of(int signal) {
  std::signal(signal, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(signal);
  _exit(status_after(signal));
}

}  // namespace shardfit
