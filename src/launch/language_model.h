// A model that continues sequences of ids. The engine module implements it; see launch/module.h.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "launch/engine.h"
#include "plan/inference.h"

namespace shardfit {

struct SequenceImage {
  PlacedImage place;
  std::span<const std::uint8_t> rgb;  // [height, width, 3]
};

// Has a key-value cache with a slot for each of the plan's sequences. A slot remembers its last sequence, and whatever
// the next one has in common with that is not computed again.
class LanguageModel {
 public:
  struct Sequence {
    int64_t slot = 0;
    std::span<const int32_t> ids;                // From 1 to the plan's context, each within the vocabulary.
    std::span<const SequenceImage> images = {};  // In order, and each within the plan's image_patches.
  };

  virtual ~LanguageModel() = default;

  // The logits of the token that follows each sequence, [sequences, vocabulary]. No two share a slot. The caller may
  // overwrite the result, which lasts until the next call.
  virtual std::span<float> next_logits(std::span<const Sequence> sequences) = 0;

  virtual int64_t computed_tokens() const = 0;  // That have gone through the layers so far.
};

// Allocates the plan, which fits, and reads the weights. `prepared` outlives the model. Throws UserError and
// DoesNotFit.
std::unique_ptr<LanguageModel> load_language_model(const PreparedJob& prepared, const InferencePlan& plan);

}  // namespace shardfit

// What each module exports. The caller owns the result.
extern "C" shardfit::LanguageModel* shardfit_load_model(const shardfit::PreparedJob& prepared,
                                                        const shardfit::InferencePlan& plan);
