#include "stand_in/queues.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <string>

#include "stand_in/card.h"
#include "stand_in/ledger.h"

namespace stand_in {
namespace {

struct Queues {
  std::mutex mutex;
  CUstream_st default_stream;
  Progress queued;
  Progress done;
  std::map<pthread_t, Progress> seen;  // What each thread has waited for.
};

thread_local bool owes_a_wait = false;

Queues& queues() { return lasting<Queues>(); }

CUstream_st& stream_of(cudaStream_t stream) { return stream == nullptr ? queues().default_stream : *stream; }

// Returns whether `progress` gained anything.
bool advance(Progress& progress, const Progress& to) {
  bool gained = false;
  for (const auto& [stream, pieces] : to) {
    int64_t& own = progress[stream];
    gained = gained || pieces > own;
    own = std::max(own, pieces);
  }
  return gained;
}

// Returns whether the calling thread had to wait.
bool finish(const Progress& work) {
  const std::lock_guard lock(queues().mutex);
  advance(queues().done, work);
  return advance(queues().seen[pthread_self()], work);
}

void refuse_if_a_wait_is_owed() {
  if (owes_a_wait) fail("an asynchronous copy uses unpinned memory");
}

}  // namespace

void enqueue(cudaStream_t stream, std::string_view group, std::string_view name) {
  refuse_if_a_wait_is_owed();
  use_card(thread_card);
  count(group, name);
  const std::lock_guard lock(queues().mutex);
  CUstream_st& queue = stream_of(stream);
  queue.behind[&queue] = ++queues().queued[&queue];
}

void launch(cudaStream_t stream, std::string_view kernel, dim3 grid, dim3 block) {
  const int64_t threads = int64_t{block.x} * block.y * block.z;
  if (threads == 0 || threads > 1024 || std::min({grid.x, grid.y, grid.z}) == 0 || grid.x > INT32_MAX ||
      std::max(grid.y, grid.z) > 65535) {
    fail("no card takes the grid or the block of " + std::string(kernel));
  }
  enqueue(stream, "calls", kernel);
}

void demand_a_wait() { owes_a_wait = true; }

void record(cudaEvent_t event, cudaStream_t stream) {
  refuse_if_a_wait_is_owed();
  count("other", "events");
  const std::lock_guard lock(queues().mutex);
  *event = {event->timed, true, std::chrono::steady_clock::now(), stream_of(stream).behind};
}

void make_wait(cudaStream_t stream, cudaEvent_t event) {
  const std::lock_guard lock(queues().mutex);
  if (!event->recorded) fail("a stream waits for an event that was never recorded, which orders nothing");
  advance(stream_of(stream).behind, event->behind);
}

void wait_for(cudaEvent_t event) {
  if (finish(event->behind)) note_wait("cudaEventSynchronize");
}

void wait_for(cudaStream_t stream) {
  owes_a_wait = false;
  finish(stream_of(stream).behind);
  note_wait("cudaStreamSynchronize");
}

void wait_for_device(std::string_view function) {
  refuse_if_a_wait_is_owed();
  finish(queues().queued);
  note_wait(function);
}

bool is_reached(cudaEvent_t event) {
  const std::lock_guard lock(queues().mutex);
  Progress done = queues().done;
  return event->recorded && !advance(done, event->behind);
}

}  // namespace stand_in
