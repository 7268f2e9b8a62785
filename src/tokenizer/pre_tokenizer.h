// Cuts text into the words that byte-pair encoding works on.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "tokenizer/pattern.h"

namespace shardfit {

// One pass over each piece that the pass before it left. Split, Digits and ByteLevel are all made of these.
struct SplitStep {
  // What becomes of a match.
  enum class Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  std::optional<Pattern> pattern;
  bool digits = false;  // Without a pattern: each numeric character is a match.
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;            // The gaps count as the matches.
  bool add_prefix_space = false;  // First put a space before a piece that starts with none.
};

using WordSink = std::function<void(std::string_view)>;

// Hands over the words of the non-empty `text` in order. None is empty, and each is valid only during its call.
// Recurses once for each step.
void split_words(std::span<const SplitStep> steps, std::string_view text, const WordSink& sink);

}  // namespace shardfit
