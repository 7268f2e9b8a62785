// What a model holds while it generates: on one device, whole, and with nothing offloaded.
#pragma once

#include <vector>

#include "plan/buffers.h"

namespace shardfit {

struct InferenceShape {
  DType compute = DType::kFloat32;  // Also of the cache, and of the weights that are not packed.
  int64_t context = 0;              // The most tokens of one sequence, prompt and answer together.
  int64_t sequences = 1;            // That are continued side by side.
  int64_t image_patches = 0;        // Of the largest image. The tower takes one at a time.
};

struct InferencePlan {
  bool fits = false;
  InferenceShape shape;
  Hardware hardware;  // One rank.
  Placement placement;
  std::vector<Buffer> buffers;
};

// What one process may use once a node's ranks have ended: all their cores, and all their RAM or the first one's GPU.
Hardware as_one_rank(const Hardware& node);

// Only packed matrices are then held in another type than `compute`.
ModelLayout lay_out_for_inference(const ModelSpec& spec, Tuning tuning, DType compute);

// `hardware` has one rank. `data` is what the caller's prompts take.
InferencePlan plan_inference(const ModelSpec& spec, const Tuning& tuning, const InferenceShape& shape,
                             const Hardware& hardware, Bytes data = {});

// Of a plan that does not fit: what it needs, and what there is. No full stop.
std::string describe_shortfall(const InferencePlan& plan);

}  // namespace shardfit
