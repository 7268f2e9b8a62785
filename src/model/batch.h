// One sweep's rows, packed end to end without padding, as the indices that the kernels take.
#pragma once

#include <vector>

#include "data/dataset.h"
#include "ops/ops.h"
#include "plan/layout.h"

namespace shardfit {

// Tensors are int32 views of device memory.
struct Batch {
  struct Pass {
    int64_t first_token = 0;
    int64_t tokens = 0;
    Tensor positions;  // [tokens], each within its row.
    ops::PackedRows rows;
  };

  // The tokens whose ids lie in one vocabulary tile.
  struct Lookup {
    Tensor tokens;
    Tensor ids;               // Counted within the tile.
    int64_t with_gradient{};  // The first this many. The rest have the padding id.
  };

  int64_t tokens = 0;
  int64_t targets = 0;
  std::vector<Pass> passes;
  std::vector<Lookup> lookups;  // For each tile.
  Tensor target_tokens;         // [targets]: the tokens that are scored,
  Tensor labels;                // and against what.
  int64_t indices = 0;          // How much of the buffers is in use.
};

// Writes the indices into `host`. The batch views `device`, and is valid once they have been copied there.
Batch pack_batch(const TokenRows& rows, const SweepRows& sweep, const ModelSpec& spec, const ModelLayout& layout,
                 const Tensor& host, const Tensor& device);

}  // namespace shardfit
