// From the spellings of tokens back to text, in the steps that tokenizer.json names.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tokenizer/normalizer.h"

namespace shardfit {

struct Spelling {
  std::string text;    // Valid UTF-8, before and after each step.
  bool added = false;  // An added token outside the vocabulary is plain text, even in a byte-level model.
};

using DecodeStep = std::function<void(std::vector<Spelling>&)>;
using Decoder = std::vector<DecodeStep>;  // The text is what the last step leaves, joined.

void fuse(std::vector<Spelling>& tokens);
void join_with_spaces(std::vector<Spelling>& tokens);
void decode_byte_level(std::vector<Spelling>& tokens);
void decode_byte_fallback(std::vector<Spelling>& tokens);  // A broken run of <0x..> gives U+FFFD for each of them.

DecodeStep changing_each(TextChange change);

// Takes up to so many of `character` from the start and the end of each token.
DecodeStep stripping(std::string character, int from_start, int from_end);

// Metaspace: `space` becomes a space, or nothing in the first token if the text was `prefixed`.
DecodeStep restoring_spaces(std::string space, bool prefixed);

}  // namespace shardfit
