// What the parts of the model share.
//
// They know nothing of sharding. Each call is given a whole group's weights, flat and in the compute type, and in a
// backward a flat fp32 group to add the gradient to. It runs on the calling stream, in planned buffers.
#pragma once

#include "device/memory.h"
#include "plan/layout.h"
#include "plan/placement.h"

namespace shardfit {

// All of it outlives the objects that are given it.
struct ModelContext {
  const ModelSpec& spec;
  const ModelLayout& layout;
  const Placement& placement;
  const RankPlacement& rank;
  const Memory& memory;

  Tensor activations(std::string_view name) const { return memory.buffer(name, scalar_type(placement.compute)); }
};

}  // namespace shardfit
