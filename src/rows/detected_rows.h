// Rows whose format is told from their own fields, by ms-swift's names for them. Each function throws BadRow.
#pragma once

#include <string>
#include <vector>

#include "rows/conversation.h"

namespace shardfit {

std::vector<std::string> detected_field_names();

// Messages, Alpaca, or query and response. The last turn may lack its answer; a lone text is an answer to nothing.
Conversation detect_conversation(const Json& row, const DataRules& rules);

// Whether it has only a response, as opposed to messages or a plain text.
bool lacks_prompt(const Json& row);

// A text to embed: the row's messages, its "text", or its prompt.
Conversation detect_lone_text(const Json& row);

struct EmbeddingTexts {
  std::vector<Conversation> texts;  // The anchor, the positive, then the negatives.
  std::optional<float> label;
  std::vector<std::string> remarks;  // As a conversation's.
};
EmbeddingTexts detect_embedding_texts(const Json& row);

}  // namespace shardfit
