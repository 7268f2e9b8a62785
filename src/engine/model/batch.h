// One sweep's rows, packed end to end without padding, as the indices that the kernels take.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "dataset/dataset.h"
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

// In generation: some consecutive tokens of one sequence.
struct CachedRow {
  int64_t slot = 0;        // The sequence's place in the caches.
  Range tokens;            // Those before them are in the slot already.
  int64_t prefix = 0;      // How many leading keys all queries see. At most tokens.end.
  bool both_ways = false;  // The tokens are an image's, which see each other.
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
    ops::PackedRows squares;        // In a tower: the same patches, cut into their windows.
    std::vector<CachedRow> cached;  // For each row, in generation only.

    Tensor rows_of(const Tensor& sweep) const { return sweep.narrow(0, first_token, tokens); }
  };

  // The tokens whose ids lie in one vocabulary tile.
  struct Lookup {
    Tensor tokens;
    Tensor ids;               // Counted within the tile.
    int64_t with_gradient{};  // The first this many. The rest have the padding id.
  };

  struct Image {
    ImageGrid grid;
    std::optional<std::uint64_t> dropout_key;
  };

  const TokenRows* from = nullptr;
  RowList rows;  // Of `from`, in the order of their tokens.
  int64_t tokens = 0;
  int64_t targets = 0;
  std::vector<Pass> passes;
  std::vector<Lookup> lookups;  // For each tile.
  Tensor target_tokens;       // [targets]: the tokens that are scored, or without an output layer each sequence's last.
  Tensor labels;              // What they are scored against.
  Tensor target_keys;         // In their place without an output layer: the targets' dropout keys, if there is dropout.
  std::vector<Image> images;  // In the order of their tokens. Not in generation.
  Tensor image_tokens;        // Undefined if there are none. They are in no lookup.
  int64_t first_feature = 0;  // The first one's place among the tower's outputs. The others follow.
  std::vector<Tensor> axes;   // Their positions, for RotaryTables::compose().
  int64_t indices = 0;        // How much of the buffers is in use.
};

// Writes the indices into `host`. The batch views `device`, and is valid once they have been copied there.
Batch pack_batch(const ModelContext& context, const RowsInPlay& rows, const SweepRows& sweep, const Tensor& host,
                 const Tensor& device);

// ---- Generation, where a row's earlier tokens have been through the model already

struct Continuation {
  std::span<const int32_t> ids;  // The whole row.
  Range fresh;                   // The tokens to compute. If the row's last is among them, that is a target.
  int64_t slot = 0;
  std::vector<PlacedImage> images = {};  // Of the whole row. The fresh tokens are all text, or all of one image.
};

// As pack_batch(), in one pass and without labels. No more than one of the rows has an image's tokens.
Batch pack_continuations(const ModelContext& context, std::span<const Continuation> rows, const Tensor& host,
                         const Tensor& device);

// How many leading tokens have the same keys and values in both rows. Equal ids are not enough for that: in some
// families the rotation depends on the row's length, or a token sees later ones.
int64_t tokens_computed_alike(const ModelContext& context, std::span<const int32_t> one,
                              std::span<const int32_t> other);

}  // namespace shardfit
