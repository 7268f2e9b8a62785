// The processes of one attempt at a job, as their launcher waits for them.
#pragma once

#include <chrono>
#include <csignal>
#include <map>
#include <optional>
#include <vector>

#include "launch/signals.h"

namespace shardfit {

// Holds back the signals that a launcher acts on, as long as the object lives, so that they can be waited for.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue() { release(); }

  void release() const;  // For a forked child, too.

  // The next signal, or 0 if `time` passes without one.
  int wait(std::chrono::milliseconds time);

  int stop_signal() const { return stop_signal_; }  // 0 until a stop has been asked for.
  bool stop_repeated() const { return stop_repeated_; }

 private:
  sigset_t held_{};
  sigset_t before_{};
  StopCounter stops_;
  int stop_signal_ = 0;
  bool stop_repeated_ = false;
};

// None outlives this object.
class Children {
 public:
  struct Ending {
    int rank;
    int status;  // As waitpid() gives it. WIFSTOPPED: the rank has been suspended for too long.
  };

  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();

  void add(pid_t pid, int rank) { running_[pid] = {.rank = rank}; }

  // Passes signals on until all ranks have ended, or a moment after one has failed, or a stop is repeated.
  // Returns the endings other than success, in order.
  std::vector<Ending> wait(SignalQueue& signals, std::chrono::seconds longest_suspension);

 private:
  struct Child {
    int rank = 0;
    int status = 0;  // The last that waitpid() gave.
    std::chrono::milliseconds suspended{0};
  };

  void reap(std::vector<Ending>& endings);

  std::map<pid_t, Child> running_;
};

// Whether a rank that ended with this waitpid() status had saved and stopped, as it was asked to.
bool stopped_on_request(int status);

}  // namespace shardfit
