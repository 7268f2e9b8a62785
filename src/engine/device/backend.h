// All that differs between a CPU and a GPU, apart from kernels and collectives.
#pragma once

#include <memory>

#include "device/tensor.h"

namespace shardfit {

// A point in a device's own queue of work.
class DeviceMarker {
 public:
  virtual ~DeviceMarker() = default;
  virtual void block_stream() = 0;  // Makes the calling thread's device queue wait. Returns at once.
  virtual void block_host() = 0;    // Returns when the device has got there.
  virtual double seconds_since(const DeviceMarker& earlier) const = 0;  // Both are timed, and have been reached.
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Called once by the thread of each stream. With `device_queue`, its ATen calls get a queue of their own.
  virtual void attach_thread(bool device_queue) = 0;

  // Lets the calling thread's device queue go ahead of the others. Called after attach_thread().
  virtual void prioritize_queue() {}

  // Sets memory aside for the temporaries of the calling thread's ops, so that they cannot pile up beyond it.
  virtual void reserve_temporaries(Bytes /*size*/) {}

  // Marks what the calling thread has queued so far. Null if calls finish before they return, as on a CPU.
  virtual std::unique_ptr<DeviceMarker> mark(bool timed) = 0;

  // Zeroed bytes of the device or host tier, page-aligned and already backed by real memory. Host memory is pinned
  // where that means something. Throws DoesNotFit.
  virtual Tensor allocate(Tier tier, Bytes size) = 0;

  // The operating system's or the driver's figure for this rank's peak so far.
  virtual Bytes measured_peak() = 0;
};

std::unique_ptr<Backend> make_cpu_backend();

// Anonymous pages at their exact size, zeroed and resident. Throws DoesNotFit.
Tensor map_pages(Bytes size);

}  // namespace shardfit
