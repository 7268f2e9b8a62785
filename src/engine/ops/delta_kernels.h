// The CPU's delta rule (ops/delta_rule.h) for one key head of one row, on the calling thread.
#pragma once

#include "base/delta_shape.h"
#include "ops/kernels.h"

namespace shardfit::ops::kernels {

struct DeltaHead {
  DeltaShape shape;
  TileKernels tiles;  // For the operands' type.
  int64_t element_size = 0;
  const void* log_rates = nullptr;
  const void* biases = nullptr;
  int64_t key_head = 0;
  int64_t tokens = 0;
  Rows<void> qkv{};  // Each from the row's first token on, with all heads.
  Rows<void> gates{};
  Rows<void> out{};  // Or its gradient.
};

// `workspace` has cpu_delta_tiles(), zeroed before its first use, and for the backward then cpu_delta_history().
struct DeltaKernels {
  void (*forward)(const DeltaHead& head, float* workspace, float* state);  // state[hv,dk,dv] may be null.
  void (*backward)(const DeltaHead& head, float* workspace, float* sums);  // Adds to sums[2,hv].
};

DeltaKernels delta_kernels();

}  // namespace shardfit::ops::kernels
