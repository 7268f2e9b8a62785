// Picks the next token from a model's logits, by the rules of transformers' generate and in its order.
#pragma once

#include <cstdint>
#include <span>

#include "base/units.h"

namespace shardfit {

struct Sampling {
  double temperature = 0;  // 0: the likeliest token, and top_k and top_p do not apply.
  int64_t top_k = 0;       // 0: no limit. Tokens that tie with the last one stay too.
  double top_p = 1;
  double repetition_penalty = 1;
};

// `seen` are the ids so far, the prompt's included. The result is a function of the arguments alone, and the logits are
// overwritten. Throws RunError if one of them is NaN, or the largest is infinite.
int32_t pick_token(std::span<float> logits, std::span<const int32_t> seen, const Sampling& sampling,
                   std::uint64_t random_bits);

}  // namespace shardfit
