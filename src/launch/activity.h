// Whether this process is doing anything, which tells a deadlock from slow work.
#pragma once

#include <chrono>

namespace shardfit {

class IdleProbe {
 public:
  // True if the process has used next to no processor time since the last call, and each of its threads sleeps on a
  // lock, a timer or a socket. One that waits for a file is at work, however slow the disk. So is one that the system
  // will not describe. The calling thread, always the same, is left out.
  bool idle();

 private:
  std::chrono::nanoseconds used_{0};
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
};

}  // namespace shardfit
