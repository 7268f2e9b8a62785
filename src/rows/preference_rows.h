// Rows that compare or rate answers, in any formatting. Each function throws BadRow.
#pragma once

#include "rows/conversation.h"

namespace shardfit {

struct PreferencePair {
  Conversation chosen;  // Each ends with its answer.
  Conversation rejected;
  float margin = 0;  // By which a reward model is to set the two apart.
};

// An answer is a text, a message, a list of messages that go on from the prompt, or a whole conversation.
PreferencePair read_pair(const Json& row, const DataSource& source);

struct RatedAnswer {
  Conversation conversation;
  bool is_desirable = true;
};

RatedAnswer read_rated(const Json& row, const DataSource& source);

}  // namespace shardfit
