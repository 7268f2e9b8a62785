// Lists of messages in any of the usual spellings. Each function throws BadRow.
#pragma once

#include <string>
#include <vector>

#include "rows/conversation.h"

namespace shardfit {

// OpenAI's, Anthropic's, ShareGPT's and ms-swift's spellings, and items that are whole turns. With `tags`, only their
// names for fields and roles. `tools` are the row's, from read_tools(). A message that is a call joins the answer
// before it.
std::vector<Message> read_messages(const Json& list, const Json& tools, const Tags* tags = nullptr);

// Appends `read` to the row's system message, if there is one. A leading system message replaces that.
void add_messages(std::vector<Message> read, std::vector<Message>& messages);

// The answer of a row that has no messages, with the row's "reasoning_content".
Message answer_of(const Json& row, std::string text);

// A row whose "label" is false, as in KTO's data, shows what not to say: none of its answers is learned.
void apply_rating(const Json& row, std::vector<Message>& messages);

}  // namespace shardfit
