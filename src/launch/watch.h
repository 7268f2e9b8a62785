// Sees that all ranks end together, for one stated reason, whoever started them and wherever they run.
//
// Each rank has a thread that holds a connection to rank 0 and sends signs of life, whatever the rank is busy with.
// Rank 0 judges the others, and they judge rank 0. The first failure that it learns of goes to all: a rank's own error,
// a connection that closed, or a finding of the Roster.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launch/launcher.h"
#include "launch/roster.h"

namespace shardfit {

class Watch {
 public:
  // Returns the text that rank 0 gives, once it has.
  using Broadcast = std::function<std::string(const std::string&)>;

  // For two ranks or more. `fail` is called once, on any thread, and ends the process. Throws RunError.
  Watch(const World& world, Patience patience, const Broadcast& broadcast, FailRank fail);
  ~Watch();  // Without leave(), the others take this rank for dead.

  // For each collective, as it is entered. From any thread.
  void count_exchange();

  // Ends all ranks with this error, unless another came first.
  [[noreturn]] void fail(const std::exception& error);

  // Returns once all ranks have called it. From then on they may end.
  void leave();

  // The same without waiting, where the ranks end at different times. The others fail if they then enter a collective
  // that this rank did not.
  void depart();

 private:
  class Keeper;
  std::unique_ptr<Keeper> keeper_;
};

}  // namespace shardfit
