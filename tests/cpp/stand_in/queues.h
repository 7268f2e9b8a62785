// Streams and events, on a device that is as slow as it may be: work is done only once a thread has waited for it.
//
// So a wait for an event counts if the event stands behind work that this thread has not waited for before. That does
// not depend on timing.
#pragma once

#include <driver_types.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <string_view>

namespace stand_in {

// For each stream, how many of its pieces of work come before some point.
using Progress = std::map<const CUstream_st*, int64_t>;

}  // namespace stand_in

// CUDA's headers leave these two to the library.
struct CUstream_st {
  int priority = 0;  // Lower goes first.
  stand_in::Progress behind;
};

struct CUevent_st {
  bool timed = false;
  bool recorded = false;
  std::chrono::steady_clock::time_point time;
  stand_in::Progress behind;
};

namespace stand_in {

// Null is the default stream. The work is counted under `group` and `name`.
void enqueue(cudaStream_t stream, std::string_view group, std::string_view name);

// Also fails a grid or a block that a card would refuse.
void launch(cudaStream_t stream, std::string_view kernel, dim3 grid, dim3 block);

// CUDA stages a copy of pageable memory, and may block. That is harmless only if the caller waits for it anyway, so its
// next call must be wait_for() that stream.
void demand_a_wait();

void record(cudaEvent_t event, cudaStream_t stream);
void make_wait(cudaStream_t stream, cudaEvent_t event);

void wait_for(cudaEvent_t event);
void wait_for(cudaStream_t stream);
void wait_for_device(std::string_view function);

bool is_reached(cudaEvent_t event);  // Whether any thread has waited for all the work before it.

}  // namespace stand_in
