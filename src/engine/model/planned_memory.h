// From a plan's buffer list to the memory that holds it.
#pragma once

#include <vector>

#include "device/memory.h"
#include "plan/buffers.h"

namespace shardfit {

// All but the reserves, which libraries take for themselves.
inline std::vector<BufferRequest> requests_for(const std::vector<Buffer>& buffers) {
  std::vector<BufferRequest> requests;
  for (const Buffer& buffer : buffers) {
    if (buffer.category != Category::kReserve) requests.push_back({buffer.name, buffer.tier, buffer.size});
  }
  return requests;
}

}  // namespace shardfit
