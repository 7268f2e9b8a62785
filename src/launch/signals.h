// What signals ask of a run. SIGINT, SIGTERM and SIGHUP: finish the step, save and exit. SIGUSR1: save and go on.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardfit {

struct Requests {
  bool stop = false;
  bool save = false;
};

// Without SIGHUP if the process was started to ignore it, as by nohup.
std::vector<int> stop_signals();

// For the start of a job, when there is nothing to save: the stop signals end the process, and SIGUSR1 does nothing.
// Under torchrun, the process also ends when torchrun does.
void exit_on_signals();

// Called before step 1. From then on the signals become requests, and only a second stop ends the process at once.
void defer_signals();

// This process's requests: `save` since the last call, `stop` ever. The ranks must share them before they act.
Requests take_requests();

// Has this process say at once, when a stop is asked for, that it will follow the step. For one rank of a node.
void acknowledge_signals();

// The exit status of a run that has saved and stopped: a shell's for the signal, since the work is not done.
constexpr int status_after(int signal) { return 128 + signal; }
int status_after_stop();  // For the signal that this process had. If another rank had it, for SIGTERM.

// Sends a launcher's signal on to a rank, which may have had it already, and so does not count it as a second one.
void forward_signal(pid_t rank, int signal);

// Tells a second request to stop from an echo of the first: `timeout` signals its child and then the whole group, and a
// scheduler signals both torchrun and the ranks, to which torchrun passes it on. Safe in a signal handler.
class StopCounter {
 public:
  // `sender` is 0 for a terminal. Returns whether this one asks a second time.
  bool is_second(pid_t sender, std::int64_t milliseconds);
  // SIGHUP is not counted: a closing terminal sends several, and nobody is there to insist.
  bool is_second(const siginfo_t& signal);

 private:
  struct Signal {
    pid_t sender;
    std::int64_t milliseconds;
  };
  std::optional<Signal> first_;
};

// Ends the process as the signal would without a handler, so that a shell stops its script too.
[[noreturn]] void die_of(int signal);

}  // namespace shardfit
