// Ordered queues of work, and the events that order one queue after another.
//
// A stream is a thread, on every back end. On a CPU its tasks do the work. On a GPU they queue kernels and copies, and
// an event also carries the CUDA event that follows them. So disk, host and device work order each other in one way,
// and the CPU tests run the very code that schedules a GPU.
//
// Invariant: a task waits only for tasks that were submitted before it, so streams cannot deadlock.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "device/backend.h"

namespace shardfit {

class Stream;

// The completion of any number of tasks. A default one has already fired, like a CUDA event that was never recorded.
class Event {
 public:
  Event& operator+=(const Event& other);  // Then fires once both have.
  friend Event operator+(Event a, const Event& b) { return a += b; }

 private:
  friend class Stream;
  friend class Streams;

  struct Mark {
    const Stream* stream = nullptr;
    int64_t sequence = 0;
    std::atomic<bool> issued = false;
    std::unique_ptr<DeviceMarker> on_device;  // Set before `issued`.
  };

  void wait(bool on_device_queue) const;

  std::vector<std::shared_ptr<Mark>> marks_;  // The latest of each stream.
};

// A tensor, and the event after which it may be used.
struct Lease {
  Tensor tensor;
  Event ready;
};

// The first exception that any task threw. From then on tasks are skipped, so nothing computes on a failed read.
class Failure {
 public:
  void set(std::exception_ptr error);
  std::exception_ptr get() const;

 private:
  mutable std::mutex mutex_;
  std::exception_ptr error_;
};

class Stream {
 public:
  struct Options {
    const char* name = "";
    Tier tier = Tier::kDevice;  // Where the operands of its ops must live.
    int threads = 1;
    bool timed = false;
    std::optional<std::uint64_t> jitter_seed;  // Delays tasks at random, to expose a missing wait.
  };

  Stream(Backend& backend, Failure& failure, const Options& options);
  ~Stream();  // Finishes what is queued.

  // Queues `task` behind this stream's earlier ones, to start once `after` has fired. For one submitting thread.
  Event run(Event after, std::function<void()> task);

  const Event& last() const { return last_; }

  // The time that a timed stream's tasks have taken so far, waits left out. Only while it is idle, and now and then:
  // on a GPU it holds two events for each task since the last call.
  double busy_seconds();

 private:
  struct Task {
    Event after;
    std::function<void()> body;
    std::shared_ptr<Event::Mark> done;
  };

  std::optional<Task> next_task();
  void work(const Options& options);
  void execute(const Task& task, const Options& options);
  template <class Action>
  void unless_failed(const Action& action);

  Backend& backend_;
  Failure& failure_;
  int64_t submitted_ = 0;
  Event last_;
  double busy_seconds_ = 0;
  std::vector<std::pair<std::unique_ptr<DeviceMarker>, std::shared_ptr<Event::Mark>>> unsummed_;  // Start and end.
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Task> queue_;
  bool closing_ = false;
  std::thread thread_;
};

// One rank's streams. SHARDFIT_STREAM_JITTER=SEED delays them at random.
class Streams {
 public:
  Streams(Backend& backend, int threads);

  // Blocks the caller until `event` has fired. Throws what any task has thrown.
  void synchronize(const Event& event) const;

  Event everything() const;  // Fires when all tasks submitted so far are done.

 private:
  Failure failure_;

 public:
  Stream compute;
  Stream exchange;  // Collectives, which all ranks must issue in one order, and the casts and sums next to them.
  Stream upload;    // Host to device.
  Stream download;
  Stream host;  // Arithmetic on host memory.
  Stream disk_read;
  Stream disk_write;
};

}  // namespace shardfit
