#include "launch/watch.h"

#include <fmt/core.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <random>
#include <sstream>
#include <thread>
#include <utility>

#include "base/line.h"
#include "base/log.h"
#include "base/text.h"
#include "launch/activity.h"
#include "launch/failure.h"

// The messages, of which only the last field may hold spaces:
//   hello TOKEN WHO                      to rank 0, first
//   pulse EXCHANGES IDLE                 both ways
//   end LOST STATUS FINAL WHO MESSAGE    to rank 0 as a rank's own error, from it as the verdict
//   bye                                  to rank 0, and from it once all have said so
//   gone EXCHANGES                       both ways, last

namespace shardfit {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kWaitForCause = 5s;  // A process that dies frees its memory before it closes its connections.
constexpr auto kWaitForVerdict = 3s;

struct Who {
  int rank = 0;
  int local_rank = 0;
  int node = 0;
  pid_t pid = 0;
  std::string host;

  bool beside(const Who& other) const { return node == other.node && host == other.host; }
  std::string name() const { return fmt::format("rank {} (process {} on {})", rank, pid, host); }
  std::string text() const { return fmt::format("{} {} {} {} :{}", rank, local_rank, node, pid, host); }

  friend std::istream& operator>>(std::istream& in, Who& who) {
    in >> who.rank >> who.local_rank >> who.node >> who.pid >> who.host;
    who.host.erase(0, 1);  // The colon, which lets the name be empty.
    return in;
  }
};

struct Ending {
  Who who;
  bool lost = false;  // That rank is dead or silent, and will say nothing.
  Verdict verdict;

  std::string text() const {
    return fmt::format("end {:d} {} {:d} {} {}", lost, int{verdict.status}, verdict.final, who.text(), verdict.message);
  }

  friend std::istream& operator>>(std::istream& in, Ending& ending) {
    int status = 0;
    in >> ending.lost >> status >> ending.verdict.final >> ending.who;
    ending.verdict.status = static_cast<ExitStatus>(status);
    return std::getline(in.ignore(), ending.verdict.message, '\0');
  }
};

struct Peer {
  Line line;
  std::optional<Who> who;  // Empty until it has said hello.
  bool leaving = false;
  std::optional<std::int64_t> gone_after;  // So many exchanges.
  Clock::time_point since = Clock::now();
};

// Rank 0 holds a connection to each rank, beside those of the store and of the collectives.
void allow_many_connections() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

class Watch::Keeper {
 public:
  Keeper(const World& world, Patience patience, const Broadcast& broadcast, FailRank fail)
      : self_{world.rank, world.local_rank, world.node, getpid(), host_name()},
        ranks_(world.size),
        patience_(patience),
        fail_(std::move(fail)),
        roster_(world.size, patience) {
    std::erase(self_.host, ' ');
    if (bell_.descriptor() < 0) throw RunError("cannot watch the other ranks: " + system_error_text());
    if (judges()) {
      invite(world, broadcast);
    } else {
      join(world, broadcast);
    }
    thread_ = std::thread([this] { run(); });
  }

  ~Keeper() {
    done_ = true;
    ring();
    if (thread_.joinable()) thread_.join();
  }

  void count_exchange() { ++exchanges_; }

  [[noreturn]] void fail(const std::exception& error) {
    if (dynamic_cast<const LostTouch*>(&error) != nullptr) std::this_thread::sleep_for(kWaitForCause);
    const Ending own{self_, false, verdict_of(error)};
    {
      const std::lock_guard lock(mutex_);
      own_failure_ = own;
    }
    ring();
    std::this_thread::sleep_for(kWaitForVerdict);
    end(own);
  }

  void leave() {
    count_exchange();
    leaving_ = true;
    ring();
    thread_.join();
  }

  void depart() {
    done_ = true;
    ring();
    thread_.join();
    tell_all(fmt::format("gone {}", exchanges_.load()));
  }

 private:
  bool judges() const { return self_.rank == 0; }
  void ring() const { eventfd_write(bell_.descriptor(), 1); }

  void invite(const World& world, const Broadcast& broadcast) {
    allow_many_connections();
    std::random_device random;
    token_ = std::uniform_int_distribution<std::uint64_t>()(random);
    const Listener& listener = listener_.emplace(/*loopback_only=*/world.one_machine);
    broadcast(fmt::format("{} {} {}", listener.port, token_, self_.text()));
  }

  void join(const World& world, const Broadcast& broadcast) {
    int port = 0;
    Who judge;
    std::istringstream(broadcast("")) >> port >> token_ >> judge;
    peers_.push_back({Line::connect(world.host_of_rank_0(), port), judge});
    tell_all(fmt::format("hello {} {}", token_, self_.text()));
    roster_.hear(judge.rank, {});
  }

  void run() {
    pthread_setname_np(pthread_self(), "watch");
    IdleProbe activity;
    Clock::time_point last_beat = Clock::now();
    while (!done_) {
      listen(std::chrono::ceil<Milliseconds>(last_beat + patience_.beat() - Clock::now()));
      pass_on_own_news();
      const auto passed = std::chrono::floor<Milliseconds>(Clock::now() - last_beat);
      if (passed < patience_.beat() || done_) continue;
      last_beat += passed;
      beat({exchanges_, activity.idle()}, passed);
    }
  }

  void listen(Milliseconds time) {
    std::vector<pollfd> sources{{bell_.descriptor(), POLLIN, 0},
                                {listener_ ? listener_->socket.descriptor() : -1, POLLIN, 0}};
    for (const Peer& peer : peers_) sources.push_back({peer.gone_after ? -1 : peer.line.descriptor(), POLLIN, 0});
    if (poll(sources.data(), sources.size(), static_cast<int>(std::max(time, 0ms).count())) <= 0) return;

    eventfd_t rings = 0;
    eventfd_read(bell_.descriptor(), &rings);
    auto source = sources.begin() + 2;
    for (Peer& peer : peers_) {
      if ((source++)->revents == 0) continue;
      for (const std::string& message : peer.line.receive()) handle(peer, message);
      const std::optional<Who>& who = peer.who;
      if (who && peer.line.closed() && !done_ && !peer.gone_after) {
        give_up(*who, "has died. Its own output, or its machine's log, may say why.");
      }
    }
    // Whatever else finds the port, such as a scanner, is dropped.
    std::erase_if(peers_, [this](const Peer& peer) {
      return !peer.who && (peer.line.closed() || Clock::now() - peer.since > patience_.silence);
    });
    if (joined_ == ranks_) listener_.reset();
    while (listener_) {
      std::optional<Line> line = Line::accept(*listener_);
      if (!line) break;
      peers_.push_back({*std::move(line), std::nullopt});
    }
  }

  void handle(Peer& peer, const std::string& message) {
    std::istringstream fields(message);
    std::string kind;
    fields >> kind;
    if (!peer.who) {
      std::uint64_t token = 0;
      Who who;
      if (kind != "hello" || !(fields >> token >> who) || token != token_) return;
      peer.who = who;
      roster_.hear(who.rank, {});
      ++joined_;
    } else if (Pulse pulse; kind == "pulse" && fields >> pulse.exchanges >> pulse.idle) {
      roster_.hear(peer.who->rank, pulse);
    } else if (Ending ending; kind == "end" && fields >> ending) {
      conclude(ending);
    } else if (std::int64_t exchanges = 0; kind == "gone" && fields >> exchanges) {
      peer.gone_after = exchanges;
    } else if (kind == "bye") {
      peer.leaving = true;
      if (!judges()) done_ = true;
    }
  }

  void pass_on_own_news() {
    std::unique_lock lock(mutex_);
    const std::optional<Ending> failure = std::exchange(own_failure_, std::nullopt);
    lock.unlock();
    if (failure && judges()) conclude(*failure);
    if (failure) tell_all(failure->text());

    if (!leaving_ || (judges() && std::ranges::count(peers_, true, &Peer::leaving) < ranks_ - 1)) return;
    leaving_ = false;
    tell_all("bye");
    if (judges()) done_ = true;
  }

  void beat(Pulse own, Milliseconds passed) {
    tell_all(fmt::format("pulse {} {:d}", own.exchanges, own.idle));
    if (judges()) roster_.hear(self_.rank, own);
    for (const Peer& peer : peers_) {
      if (!peer.who || !peer.gone_after) continue;
      if (own.exchanges > *peer.gone_after) give_up(*peer.who, "has ended, but the other ranks still need it.");
      roster_.hear(peer.who->rank, own);
    }
    const std::optional<Roster::Finding> finding = roster_.advance(passed);
    if (!finding) return;

    Who who = self_;
    for (const Peer& peer : peers_) {
      if (peer.who && peer.who->rank == finding->rank) who = *peer.who;
    }
    const std::string silence = counted(patience_.silence.count(), "second");
    switch (finding->kind) {
      case Roster::Finding::Kind::kSilent:
        give_up(who, fmt::format("has given no sign of life for {}: it is suspended, or its machine or the network is "
                                 "down. --silence-timeout sets how long that may last.",
                                 silence));
      case Roster::Finding::Kind::kStuck:
        give_up(who,
                fmt::format("is stuck: for {} it has neither computed nor used a file, while the others wait for "
                            "it. --silence-timeout sets how long that may last.",
                            silence),
                /*lost=*/false);
      case Roster::Finding::Kind::kTooSlow:
        give_up(
            who,
            fmt::format("has kept the others waiting for {}. It is at work; if that is in order, raise ddp_timeout.",
                        counted(patience_.work.count(), "second")),
            /*lost=*/false);
      case Roster::Finding::Kind::kSlow:
        log_note(fmt::format("the other ranks are waiting for {}, which is still at work.", who.name()));
    }
  }

  void tell_all(const std::string& message) {
    for (Peer& peer : peers_) {
      if (peer.who && !peer.gone_after) peer.line.send(message);
    }
  }

  [[noreturn]] void give_up(const Who& who, const std::string& reason, bool lost = true) {
    conclude({who, lost, {.message = fmt::format("{} {}", who.name(), reason)}});
  }

  // Rank 0 is told too, for it may only have been suspended.
  [[noreturn]] void conclude(const Ending& ending) {
    tell_all(ending.text());
    end(ending);
  }

  [[noreturn]] void end(const Ending& ending) {
    ending_.lock();  // For good: a second thread that gets here waits for the process to end.
    Verdict verdict = ending.verdict;
    const bool here = ending.who.beside(self_);
    if (!here && !verdict.message.starts_with(ending.who.name())) {
      verdict.message = fmt::format("{}: {}", ending.who.name(), verdict.message);
    }
    const int speaker = ending.lost && here && ending.who.local_rank == 0 && ending.who.rank != self_.rank ? 1 : 0;
    fail_(SharedFailure(verdict, self_.local_rank == speaker));
    _exit(verdict.status);
  }

  Who self_;
  const int ranks_;
  const Patience patience_;
  const FailRank fail_;

  // The thread's own, once it runs.
  Roster roster_;
  std::optional<Listener> listener_;  // On rank 0, until all have joined.
  std::list<Peer> peers_;             // On any other rank, only rank 0.
  std::uint64_t token_ = 0;
  int joined_ = 1;

  const File bell_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "an event"};  // Wakes the thread to look at what follows.
  std::atomic<std::int64_t> exchanges_ = 0;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> done_ = false;
  std::mutex mutex_;
  std::optional<Ending> own_failure_;

  std::mutex ending_;
  std::thread thread_;
};

Watch::Watch(const World& world, Patience patience, const Broadcast& broadcast, FailRank fail)
    : keeper_(std::make_unique<Keeper>(world, patience, broadcast, std::move(fail))) {}
Watch::~Watch() = default;

void Watch::count_exchange() { keeper_->count_exchange(); }
void Watch::fail(const std::exception& error) { keeper_->fail(error); }
void Watch::leave() { keeper_->leave(); }
void Watch::depart() { keeper_->depart(); }

}  // namespace shardfit
