// One sweep's rows, packed end to end without padding, as the indices that the kernels take.
#pragma once

#include <optional>
#include <vector>

#include "data/dataset.h"
#include "model/context.h"

namespace shardfit {

// The rows that all ranks work through together. A SweepRows holds indices into `list`.
struct RowsInPlay {
  const TokenRows& from;
  RowList list;
  // Empty where there is no dropout. A row's masks follow from this and from first_counter + its place in the list.
  std::optional<std::uint64_t> dropout_key;
  int64_t first_counter = 0;
};

// Tensors are int32 views of device memory.
struct Batch {
  struct Pass {
    int64_t first_token = 0;
    int64_t tokens = 0;
    Tensor positions;         // [tokens]: rows of the table of positions or of rotations.
    Tensor second_positions;  // Undefined unless the family has two.
    Tensor dropout_keys;      // Undefined unless there is dropout.
    ops::PackedRows rows;

    Tensor rows_of(const Tensor& sweep) const { return sweep.narrow(0, first_token, tokens); }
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
  Tensor target_tokens;         // [targets]: the tokens that are scored, or without an output layer each row's last.
  Tensor labels;                // What they are scored against.
  int64_t indices = 0;          // How much of the buffers is in use.
};

// Writes the indices into `host`. The batch views `device`, and is valid once they have been copied there.
Batch pack_batch(const ModelContext& context, const RowsInPlay& rows, const SweepRows& sweep, const Tensor& host,
                 const Tensor& device);

}  // namespace shardfit
