#include "launch/launcher.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <memory>
#include <thread>

#include "base/line.h"
#include "base/log.h"
#include "base/text.h"
#include "launch/children.h"
#include "launch/failure.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;
using Body = std::function<void(const World&, const FailRank&)>;

// In memory that the ranks share with the launcher. Later errors are mostly echoes of the first.
struct FirstError {
  std::atomic<bool> claimed = false;
  std::atomic<ExitStatus> status = kExitDone;  // Set once the rest is complete.
  bool final = false;
  std::array<char, 16384> message{};
};

std::shared_ptr<FirstError> share_first_error() {
  void* pages = mmap(nullptr, sizeof(FirstError), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw RunError("cannot start the ranks: " + system_error_text());
  return {new (pages) FirstError, [](FirstError* shared) { munmap(shared, sizeof(FirstError)); }};
}

[[noreturn]] void run_child(const World& world, pid_t launcher, FirstError& first, const Body& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(kExitFailed);
  const FailRank fail = [&first](const std::exception& error) {
    const Verdict verdict = verdict_of(error);
    if (!first.claimed.exchange(true)) {
      std::snprintf(first.message.data(), first.message.size(), "%s", error.what());
      first.final = verdict.final;
      first.status = verdict.status;
    }
    _exit(verdict.status);
  };
  try {
    body(world, fail);
  } catch (const std::exception& error) {
    fail(error);
  }
  std::fflush(nullptr);
  _exit(kExitDone);
}

// A rank that was killed or suspended says nothing, but is the cause of what the others say.
Verdict explain(const std::vector<Children::Ending>& endings, const FirstError& first, std::chrono::seconds silence) {
  for (const auto& [rank, status] : endings) {
    if (!WIFSIGNALED(status)) continue;
    const int signal = WTERMSIG(status);
    return {fmt::format(
        "rank {} was ended by signal {} ({}).{}", rank, signal, strsignal(signal),
        signal == SIGKILL ? " If the system ran out of memory, give a lower --device-memory or --host-memory." : "")};
  }
  if (first.status != kExitDone) return {first.message.data(), first.status, first.final};
  const auto [rank, status] = endings.front();
  if (!WIFSTOPPED(status)) return {fmt::format("rank {} ended with status {}.", rank, WEXITSTATUS(status))};
  return {fmt::format("rank {} has been suspended for {}. --silence-timeout sets how long that may last.", rank,
                      counted(silence.count(), "second"))};
}

// `world` is that of the node's first rank. All ranks have ended on return.
std::vector<Children::Ending> attempt(World world, const Body& body, FirstError& first, SignalQueue& signals,
                                      std::chrono::seconds silence) {
  // Bound here and handed to rank 0, so that no other program can take the port in between.
  std::optional<Listener> listener;
  if (world.size == world.local_size && world.size > 1) {
    world.port = listener.emplace(/*loopback_only=*/true).port;
    world.listener = listener->socket.descriptor();
  }
  const pid_t launcher = getpid();
  std::fflush(nullptr);
  Children children;
  for (; world.local_rank < world.local_size; ++world.local_rank, ++world.rank) {
    const pid_t pid = fork();
    if (pid < 0) throw RunError(fmt::format("cannot start rank {}: {}.", world.rank, system_error_text()));
    if (pid == 0) {
      signals.release();
      run_child(world, launcher, first, body);
    }
    children.add(pid, world.rank);
  }
  return children.wait(signals, silence);
}

bool cut_short(const Children::Ending& ending) {
  const int signal = WIFSIGNALED(ending.status) ? WTERMSIG(ending.status) : 0;
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP;
}

}  // namespace

int launch_ranks(const Nodes& nodes, int ranks, const Body& body, const Supervision& supervision) {
  World world{.rank = nodes.index * ranks,
              .size = nodes.count * ranks,
              .local_size = ranks,
              .node = nodes.index,
              .one_machine = nodes.one_machine};
  if (nodes.count > 1) {
    world.address = nodes.address;
    world.port = nodes.port;
  }
  if (ranks == 1 && supervision.max_restarts == 0) {
    body(world, [&world](const std::exception& error) { fail_rank(world, error); });
    return kExitDone;
  }

  const std::chrono::seconds silence(supervision.silence_seconds);
  SignalQueue signals;
  for (int restarts = 0;; ++restarts) {
    world.attempt = std::to_string(restarts);
    const std::shared_ptr<FirstError> first = share_first_error();
    const std::vector<Children::Ending> endings = attempt(world, body, *first, signals, silence);
    const int stop = signals.stop_signal();
    if (signals.stop_repeated() || (stop != 0 && std::ranges::any_of(endings, cut_short))) die_of(stop);
    if (endings.empty()) return kExitDone;
    if (std::ranges::all_of(endings, stopped_on_request, &Children::Ending::status)) {
      return stop != 0 ? status_after(stop) : WEXITSTATUS(endings.front().status);
    }

    const Verdict verdict = explain(endings, *first, silence);
    if (verdict.final || stop != 0 || restarts >= supervision.max_restarts) {
      log_error(verdict.message);
      return verdict.status;
    }
    log_warning(
        fmt::format("{} Starting again: restart {} of {}.", verdict.message, restarts + 1, supervision.max_restarts));
  }
}

void fail_rank(const World& world, const std::exception& error) {
  if (const auto* shared = dynamic_cast<const SharedFailure*>(&error)) {
    if (shared->speaks) {
      log_error(error.what());
    } else {
      std::this_thread::sleep_for(500ms);  // Once one rank has ended, the launcher ends the one that speaks.
    }
  } else if (world.local_rank == 0) {
    log_error(error.what());
  } else {
    // If the node's first rank has the same error, it reports it, and the launcher ends this one meanwhile.
    std::this_thread::sleep_for(5s);
    log_error(fmt::format("rank {}: {}", world.rank, error.what()));
  }
  _exit(verdict_of(error).status);
}

}  // namespace shardfit
