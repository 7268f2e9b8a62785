#include "launch/children.h"

#include <sys/wait.h>

#include <algorithm>

namespace shardfit {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kTick = 250ms;

// For the others to end by themselves. Rank 0 may have to tell other nodes why, and a rank that was killed may be
// slower to be reaped than those that report its loss.
constexpr auto kGrace = 1s;

}  // namespace

SignalQueue::SignalQueue() {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, as a parent may leave it, exit statuses would be lost.
  sigemptyset(&held_);
  for (const int signal : stop_signals()) sigaddset(&held_, signal);
  for (const int signal : {SIGUSR1, SIGCHLD}) sigaddset(&held_, signal);
  pthread_sigmask(SIG_BLOCK, &held_, &before_);
}

void SignalQueue::release() const { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

int SignalQueue::wait(std::chrono::milliseconds time) {
  const timespec limit{.tv_sec = time / 1s, .tv_nsec = time % 1s / 1ns};
  siginfo_t info{};
  const int signal = sigtimedwait(&held_, &info, &limit);
  if (signal > 0 && signal != SIGUSR1 && signal != SIGCHLD) {
    stop_signal_ = signal;
    if (stops_.is_second(info)) stop_repeated_ = true;
  }
  return std::max(signal, 0);
}

bool stopped_on_request(int status) {
  const auto gives_it = [status](int signal) { return WEXITSTATUS(status) == status_after(signal); };
  return WIFEXITED(status) && std::ranges::any_of(stop_signals(), gives_it);
}

Children::~Children() {
  for (const auto& [pid, child] : running_) kill(pid, SIGKILL);
  for (const auto& [pid, child] : running_) waitpid(pid, nullptr, 0);
}

void Children::reap(std::vector<Ending>& endings) {
  for (auto entry = running_.begin(); entry != running_.end();) {
    Child& child = entry->second;
    const bool changed = waitpid(entry->first, &child.status, WNOHANG | WUNTRACED | WCONTINUED) > 0;
    if (changed) child.suspended = 0ms;
    if (!changed || WIFSTOPPED(child.status) || WIFCONTINUED(child.status)) {
      ++entry;
      continue;
    }
    if (child.status != 0) endings.push_back({child.rank, child.status});
    entry = running_.erase(entry);
  }
}

std::vector<Children::Ending> Children::wait(SignalQueue& signals, std::chrono::seconds longest_suspension) {
  std::vector<Ending> endings;
  Clock::time_point deadline = Clock::time_point::max();
  while (!running_.empty() && Clock::now() < deadline && !signals.stop_repeated()) {
    const int signal = signals.wait(kTick);
    reap(endings);
    for (auto& [pid, child] : running_) {
      if (signal != 0 && signal != SIGCHLD) forward_signal(pid, signal);
      // In ticks, which do not pass while the launcher is suspended along with its ranks.
      if (signal != 0 || !WIFSTOPPED(child.status)) continue;
      child.suspended += kTick;
      if (child.suspended == longest_suspension) endings.push_back({child.rank, child.status});
    }
    if (!std::ranges::all_of(endings, stopped_on_request, &Ending::status)) {
      deadline = std::min(deadline, Clock::now() + kGrace);
    }
  }
  while (signals.wait(0ms) != 0) {
    // A signal to the whole group can end the ranks before it is read here.
  }
  return endings;
}

}  // namespace shardfit
