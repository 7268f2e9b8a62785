// What can be learnt of a card without making a context on it, which would take memory there.
#pragma once

#include <optional>
#include <string>

#include "base/units.h"

namespace shardfit {

std::string bus_id_of(int device);  // "0000:3B:00.0"

// Empty if NVML does not say, as for a MIG instance without privileges.
std::optional<Bytes> free_memory_of(int device);

}  // namespace shardfit
