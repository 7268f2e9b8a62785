// Makes the CPU as strict as a GPU about where operands live.
#pragma once

#include <initializer_list>

#include "base/dtype.h"

namespace at {
class Tensor;
}

namespace shardfit {

// Throws std::logic_error if an operand lies in the arena of another tier than the calling stream computes on: on a GPU
// that would crash. Passes undefined tensors, tensors outside every arena, and anything on a thread that is no stream.
void check_operands(const char* op, std::initializer_list<const at::Tensor*> operands);

// An arena's addresses, for the check, as long as the object lives.
class TierRange {
 public:
  TierRange(Tier tier, const void* begin, Bytes size);
  TierRange(const TierRange&) = delete;
  TierRange& operator=(const TierRange&) = delete;
  ~TierRange();

 private:
  const void* begin_;
};

// Declares the tier that the calling thread computes on.
void set_thread_tier(Tier tier);

}  // namespace shardfit
