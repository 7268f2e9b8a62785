// Where a job's tensors lie in a checkpoint's model or adapter files. These read headers only, and throw UserError.
#pragma once

#include "checkpoint/manifest.h"
#include "launch/engine.h"

namespace shardfit {

// The trained tensors. The frozen ones are the base's, which the manifest vouches for.
WeightIndex index_own_weights(const PreparedJob& prepared, const Path& checkpoint, const Manifest& manifest);

// Every tensor of the job. Under another trainer's adapter, the frozen ones are the job's base.
WeightIndex index_foreign_weights(const PreparedJob& prepared, const Path& checkpoint);

// The reference of preference training: `base` under the job's ref adapter, or else under an adapter that does nothing.
// Throws UserError unless that adapter has the job's targets, rank and alpha.
WeightIndex with_reference_adapter(const PreparedJob& prepared, WeightIndex base);

}  // namespace shardfit
