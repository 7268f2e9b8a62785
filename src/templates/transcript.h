// A conversation as transformers hands it to a model's own Jinja template.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rows/conversation.h"
#include "templates/thought.h"

namespace shardfit {

struct TranscriptStyle {
  bool joins_neighbours = false;  // Messages of one speaker that follow each other become one. Results do not.
};

// JSON text, because a number keeps its digits.
struct Transcript {
  std::string messages;                   // A list. Each has a "role" and a string as its "content", and no null.
  std::string tools;                      // A list of {"type": "function", "function": ...}, or null.
  std::string arguments;                  // An object of more variables for the template.
  std::vector<std::optional<bool>> loss;  // For each message, whether it is learned, if the row says so.
};

// Throws BadRow if messages that are to be joined are not both learned, or both not.
Transcript transcript_of(const Conversation& conversation, const TranscriptStyle& style = {});

// The text of an answer after its reasoning, which is put within `words`.
std::string text_with_thought(const Message& answer, const ThoughtWords& words = {});

}  // namespace shardfit
