#include "launch/launcher.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"

namespace shardfit {
namespace {

using namespace std::chrono_literals;

// In memory that the ranks share with the launcher. Later errors are mostly echoes of the first.
struct FirstError {
  std::atomic<bool> claimed = false;
  std::atomic<int> status = kExitDone;  // Set once the message is complete.
  std::array<char, 16384> message{};
};

std::shared_ptr<FirstError> share_first_error() {
  void* pages = mmap(nullptr, sizeof(FirstError), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw RunError("cannot start the ranks: " + system_error_text());
  return {new (pages) FirstError, [](FirstError* shared) { munmap(shared, sizeof(FirstError)); }};
}

// Bound here and handed to rank 0, so that no other program can take the port in between.
File listen_on_loopback(World& world) {
  File socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "the ranks' socket");
  sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(socket.descriptor(), generic, size) != 0 || listen(socket.descriptor(), SOMAXCONN) != 0 ||
      getsockname(socket.descriptor(), generic, &size) != 0) {
    throw RunError(fmt::format("cannot listen on 127.0.0.1, where the ranks meet: {}.", system_error_text()));
  }
  world.port = ntohs(address.sin_port);
  world.listener = socket.descriptor();
  return socket;
}

[[noreturn]] void run_child(const World& world, pid_t launcher, FirstError& first,
                            const std::function<void(const World&, const FailRank&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(kExitFailed);
  const FailRank fail = [&first](const std::exception& error) {
    if (!first.claimed.exchange(true)) {
      std::snprintf(first.message.data(), first.message.size(), "%s", error.what());
      first.status = exit_status(error);
    }
    _exit(exit_status(error));
  };
  try {
    body(world, fail);
  } catch (const std::exception& error) {
    fail(error);
  }
  std::fflush(nullptr);
  _exit(kExitDone);
}

// The ranks that still run, by process id. None outlives this object.
class Children {
 public:
  ~Children() {
    for (const auto& [pid, rank] : ranks_) kill(pid, SIGKILL);
    for (const auto& [pid, rank] : ranks_) waitpid(pid, nullptr, 0);
  }

  void add(pid_t pid, int rank) { ranks_[pid] = rank; }

  // Waits until all have succeeded or one has not, and then says how that one ended.
  struct Ending {
    int rank;
    int status;  // As waitpid() gives it.
  };
  std::optional<Ending> wait_for_failure() {
    while (!ranks_.empty()) {
      const std::optional<Ending> ending = reap(0);
      if (!ending || ending->status == 0) continue;
      // A rank that was killed says nothing, and the others may be quicker to report its loss than it is to be reaped.
      std::this_thread::sleep_for(100ms);
      while (const std::optional<Ending> other = reap(WNOHANG)) {
        if (WIFSIGNALED(other->status) && !WIFSIGNALED(ending->status)) return other;
      }
      return ending;
    }
    return std::nullopt;
  }

 private:
  std::optional<Ending> reap(int flags) {
    int status = 0;
    const pid_t pid = waitpid(-1, &status, flags);
    SHARDFIT_ASSERT(pid >= 0 || errno == EINTR || ranks_.empty());
    const auto child = ranks_.extract(pid);
    return child ? std::optional(Ending{child.mapped(), status}) : std::nullopt;
  }

  std::map<pid_t, int> ranks_;
};

int report(Children::Ending ending, const FirstError& first) {
  if (WIFSIGNALED(ending.status)) {
    const int signal = WTERMSIG(ending.status);
    log_error(fmt::format("rank {} was ended by signal {} ({}).{}", ending.rank, signal, strsignal(signal),
                          signal == SIGKILL ? " If the system ran out of memory, give a lower --device-memory or "
                                              "--host-memory."
                                            : ""));
    return kExitFailed;
  }
  if (first.status == kExitDone) {
    log_error(fmt::format("rank {} ended with status {}.", ending.rank, WEXITSTATUS(ending.status)));
    return kExitFailed;
  }
  log_error(first.message.data());
  return first.status;
}

}  // namespace

int launch_ranks(const Nodes& nodes, int ranks, const std::function<void(const World&, const FailRank&)>& body) {
  const int first_rank = nodes.index * ranks;
  World world{.rank = first_rank, .size = nodes.count * ranks, .local_size = ranks, .node = nodes.index};
  if (nodes.count > 1) {
    world.address = nodes.address;
    world.port = nodes.port;
  }
  if (ranks == 1) {
    body(world, [&world](const std::exception& error) { fail_rank(world, error); });
    return kExitDone;
  }

  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, as a parent may leave it, exit statuses would be lost.
  const std::shared_ptr<FirstError> first = share_first_error();
  std::optional<File> listener;
  if (nodes.count == 1) listener = listen_on_loopback(world);
  const pid_t launcher = getpid();
  std::fflush(nullptr);
  Children children;
  for (int rank = first_rank; rank < first_rank + ranks; ++rank) {
    world.rank = rank;
    world.local_rank = rank - first_rank;
    const pid_t pid = fork();
    if (pid < 0) throw RunError(fmt::format("cannot start rank {}: {}.", rank, system_error_text()));
    if (pid == 0) run_child(world, launcher, *first, body);
    children.add(pid, rank);
  }
  const auto failure = children.wait_for_failure();
  return failure ? report(*failure, *first) : kExitDone;
}

void fail_rank(const World& world, const std::exception& error) {
  if (world.local_rank == 0) {
    log_error(error.what());
  } else {
    // If the node's first rank has the same error, it reports it, and the launcher ends this one meanwhile.
    std::this_thread::sleep_for(5s);
    log_error(fmt::format("rank {}: {}", world.rank, error.what()));
  }
  _exit(exit_status(error));
}

}  // namespace shardfit
