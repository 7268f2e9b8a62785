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
#include "device/timeline.h"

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
    std::shared_ptr<DeviceMarker> on_device;  // Set before `issued`.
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
    Activity activity;                         // Of its tasks, until set_activity().
    std::optional<std::uint64_t> jitter_seed;  // Delays tasks at random, to expose a missing wait.
    bool urgent = false;                       // Its device queue goes ahead of the others.
  };

  Stream(Backend& backend, Failure& failure, Timeline& timeline, const Options& options);
  ~Stream();  // Finishes what is queued.

  // Queues `task` behind this stream's earlier ones, to start once `after` has fired. For one submitting thread.
  Event run(Event after, std::function<void()> task) { return run(activity_, std::move(after), std::move(task)); }
  Event run(Activity activity, Event after, std::function<void()> task);

  // For the tasks that are submitted from now on without one.
  void set_activity(Activity activity) { activity_ = activity; }

  const Event& last() const { return last_; }

  // The time that its tasks took up to the last Timeline::settle(), waits left out.
  double busy_seconds() const { return timeline_.busy_seconds(lane_); }

 private:
  struct Task {
    Event after;
    std::function<void()> body;
    std::shared_ptr<Event::Mark> done;
    Span span;
  };

  std::optional<Task> next_task();
  void work(const Options& options);
  void execute(const Task& task, const Options& options);
  template <class Action>
  void unless_failed(const Action& action);

  Backend& backend_;
  Failure& failure_;
  Timeline& timeline_;
  const int lane_;
  Activity activity_;
  int64_t submitted_ = 0;
  Event last_;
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

  // For a caller with a device queue of its own: that queue waits, and the caller only until the work is queued.
  void order_after(const Event& event) const;

  Event everything() const;  // Fires when all tasks submitted so far are done.

 private:
  Failure failure_;

 public:
  mutable Timeline timeline;
  Stream compute;
  // Collectives, which all ranks must issue in one order, and the casts and sums next to them. Other ranks wait for it,
  // so it is urgent.
  Stream exchange;
  Stream upload;  // Host to device.
  Stream download;
  Stream host;  // Arithmetic on host memory.
  Stream cast;  // Casts on the host for uploads, which would otherwise queue behind all of an update.
  Stream disk_read;
  Stream disk_write;
};

}  // namespace shardfit
