// What runs the fused kernels: a card (cuda/gpu.cc), or the tests' emulation of one. So ops/ links no CUDA.
#pragma once

#include <cstddef>

#include "base/dtype.h"

namespace shardfit::ops::fused {

struct Launch {
  const char* kernel;  // The name of a struct in ops/fused_arguments.h.
  DType type;
  int blocks;
  int threads;            // Of each block.
  const void* arguments;  // That struct. It is copied before launch() returns.
  std::size_t arguments_size;
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual DeviceKind memory() const = 0;  // Whose tensors it takes.
  virtual int most_blocks() const = 0;    // Enough to fill it.

  // Queues the kernel on the calling thread's stream. Any thread may call. Throws RunError.
  virtual void launch(const Launch& launch) = 0;
};

}  // namespace shardfit::ops::fused
