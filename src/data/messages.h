// Lists of messages in any of the usual spellings, and how each dialect groups them into turns.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/conversation.h"

namespace shardfit {

// What LLaMA-Factory puts between the results of parallel calls.
constexpr std::string_view kBetweenResults = "\n</tool_response>\n<tool_response>\n";

struct Message {
  enum class Role { kSystem, kUser, kAssistant, kCall, kResult };
  Role role = Role::kUser;
  std::string text;
  std::optional<bool> loss;
};

// OpenAI's, ShareGPT's and ms-swift's spellings, and items that are whole turns. Each tool call becomes a message.
// Throws BadRow.
std::vector<Message> read_messages(const Json& list, DataRules rules);

// Appends a remark for each kind of field that a message has and the rules do not read.
void remark_on_messages(const Json& list, DataRules rules, std::vector<std::string>& remarks);

// A leading system message replaces the system text that `conversation` has. Throws BadRow.
void add_messages(std::vector<Message> messages, DataRules rules, Conversation& conversation);

}  // namespace shardfit
