// What one rank has heard of others, and whether any of them has to be given up. No clock, no socket.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace shardfit {

using Milliseconds = std::chrono::milliseconds;

struct Patience {
  std::chrono::seconds silence{60};  // With a rank that gives no sign of life, or that holds the others up and is idle.
  std::chrono::seconds work{1800};   // With one that holds them up and is at work.

  Milliseconds beat() const;  // Between two signs of life.
};

struct Pulse {
  std::int64_t exchanges = 0;  // Collectives that the rank has entered. Whoever has the fewest holds the others up.
  bool idle = false;
};

class Roster {
 public:
  struct Finding {
    enum class Kind { kSilent, kStuck, kTooSlow, kSlow };  // The last is no failure, and comes once for each delay.
    Kind kind;
    int rank;
  };

  // Only once it has heard of all `ranks` does a roster ask who holds whom up.
  Roster(int ranks, Patience patience) : ranks_(ranks), patience_(patience) {}

  void hear(int rank, Pulse pulse) { members_[rank] = {pulse, {}}; }

  // Lets time pass. A long gap counts as two beats: the observer was suspended, and most likely the whole job with it.
  std::optional<Finding> advance(Milliseconds time);

 private:
  struct Member {
    Pulse pulse;
    Milliseconds unheard{0};
  };
  struct Delay {
    std::int64_t at = -1;  // The exchanges of those that are behind.
    Milliseconds length{0};
    Milliseconds idle{0};  // For how long none of them has been at work.
    bool told = false;
  };

  std::optional<Finding> find_delay(Milliseconds time);

  int ranks_;
  Patience patience_;
  std::map<int, Member> members_;
  Delay delay_;
};

}  // namespace shardfit
