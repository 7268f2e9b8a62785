// Cuts text into words.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "tokenizer/pattern.h"

namespace shardfit {

// One pass over each piece that the pass before it left. Split, Digits, ByteLevel and Metaspace are all made of these.
struct SplitStep {
  // What becomes of a match.
  enum class Behavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

  std::optional<Pattern> pattern;
  bool digits = false;  // Without a pattern: each numeric character is a match.
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;  // The gaps count as the matches.

  // Before the search, each space becomes `space`, and one is put before a piece that starts with none.
  enum class Prefix { kNever, kFirstPiece, kAlways };
  std::string space = " ";
  Prefix prefix = Prefix::kNever;
};

// The patterns of GPT-2, which ByteLevel has built in; of Qwen; and of GLM-4.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwenPattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen35Pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                                            R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kGlm4Pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
                                          R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

using WordSink = std::function<void(std::string_view)>;

// Hands over the words of the non-empty `text` in order. None is empty, and each is valid only during its call.
// `is_first`: whether it begins the whole text. Recurses once for each step.
void split_words(std::span<const SplitStep> steps, std::string_view text, bool is_first, const WordSink& sink);

}  // namespace shardfit
