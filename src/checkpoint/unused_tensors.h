// Tensors that training does not use, such as a vision tower, and that a saved model gets as they are, so that it loads
// wherever the original did.
#pragma once

#include <vector>

#include "launch/engine.h"

namespace shardfit {

// None for a job that saves an adapter. Throws UserError.
std::vector<UnusedTensor> open_unused_tensors(const PreparedJob& prepared);

}  // namespace shardfit
