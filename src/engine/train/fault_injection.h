// A switch for tests. SHARDFIT_INFINITE_GRADIENT=TENSOR,RANK,FIRST,LAST makes one element of that tensor's gradient
// infinite, on that rank, in the steps from FIRST to LAST.
#pragma once

#include <memory>

#include "sweep/observer.h"

namespace shardfit {

// One that sees nothing, unless the variable names this rank. Throws UserError if it is malformed.
std::unique_ptr<Observer> observer_from_environment(const ModelLayout& layout, int rank);

}  // namespace shardfit
