// The turns of `chat`: reads messages, and prints their answers.
#pragma once

#include "generate/decoding.h"
#include "generate/dialogue.h"
#include "launch/language_model.h"

namespace shardfit {

// Holds references.
struct ChatParts {
  const Tokenizer& tokenizer;
  Dialogue& dialogue;
  const Decoding& decoding;
  LanguageModel& model;
  int64_t context;  // The model's, in tokens.
  std::uint64_t seed;
  bool json;
  int64_t image_patches;  // Of the largest image that the model has room for.
};

// Until `exit` or the end of the input. Throws UserError for a message from a pipe that cannot be asked.
void converse(const ChatParts& parts);

}  // namespace shardfit
