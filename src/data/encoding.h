// A conversation as ids and labels, cut as LLaMA-Factory cuts it.
#pragma once

#include <vector>

#include "data/chat_template.h"
#include "data/conversation.h"

namespace shardfit {

struct EncodedRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // An answer's own ids; kNoLabel elsewhere.
  bool cut = false;
};

// The row has at most `cutoff` tokens and at least one target. Throws BadRow.
EncodedRow encode_conversation(Conversation conversation, const ChatTemplate& chat, const Tokenizer& tokenizer,
                               int64_t cutoff);

}  // namespace shardfit
