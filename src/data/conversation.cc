#include "data/conversation.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "data/detected_rows.h"
#include "data/json_value.h"
#include "data/messages.h"
#include "data/row_fields.h"

namespace shardfit {
namespace {

struct TaggedMessage {
  std::string role;
  std::string text;
};

void read_alpaca(const Json& row, const Columns& columns, Conversation& conversation) {
  read_history(row, columns.history, conversation);
  conversation.turns.push_back(
      {joined_prompt(row, columns.prompt, columns.query), required_text(row, columns.response)});
}

// The `openai` formatting puts a message's calls in place of its text, and joins the results that follow each other.
std::vector<TaggedMessage> read_tagged(const Json& list, const Tags& tags, bool openai) {
  std::vector<TaggedMessage> messages;
  for (const Json& item : list) {
    std::string role = required_text(item, tags.role);
    const Json& calls = member(item, "tool_calls");
    if (!is_blank(calls) && !openai && is_blank(field(item, tags.content))) {
      throw BadRow(R"(a message has only "tool_calls", which need "formatting": "openai")");
    }
    if (openai && !is_blank(calls) && (role == tags.assistant || role == tags.function)) {
      Json functions = Json::array();
      for (const Json& call : calls) functions.push_back(member(call, "function"));
      messages.push_back({tags.function, python_json(functions)});
    } else if (openai && role == tags.observation && !messages.empty() && messages.back().role == role) {
      messages.back().text.append(kBetweenResults).append(required_text(item, tags.content));
    } else {
      const bool optional = messages.empty() && role == tags.system;
      messages.push_back({std::move(role), (optional ? optional_text : required_text)(item, tags.content)});
    }
  }
  if (openai && !messages.empty() && messages.back().role == tags.observation) messages.pop_back();
  return messages;
}

// Whether the message has the `other` role, where it must have that or the `usual` one.
bool has_other_role(const TaggedMessage& message, const std::string& usual, const std::string& other) {
  if (!other.empty() && message.role == other) return true;
  if (message.role == usual) return false;
  throw BadRow(fmt::format("a message has the role {} where {} is due", in_quotes(message.role, 30), in_quotes(usual)));
}

void read_sharegpt(const Json& row, const DataSource& source, Conversation& conversation) {
  const Tags& tags = source.tags;
  const std::string& column = source.columns.messages;
  Json parsed;
  const Json& list = required_list(row, column, parsed);
  std::vector<TaggedMessage> messages = read_tagged(list, tags, source.formatting == Formatting::kOpenAi);
  remark_on_messages(list, DataRules::kLlamaFactory, conversation.remarks);
  const bool opens_with_system = !messages.empty() && !tags.system.empty() && messages[0].role == tags.system;
  if (opens_with_system) conversation.system = messages[0].text;
  for (std::size_t at = opens_with_system ? 1 : 0; at < messages.size(); at += 2) {
    Turn& turn = conversation.turns.emplace_back();
    turn.prompt_is_observation = has_other_role(messages[at], tags.user, tags.observation);
    turn.prompt = std::move(messages[at].text);
    if (at + 1 == messages.size()) throw BadRow("the last message has no answer");
    turn.answer_is_call = has_other_role(messages[at + 1], tags.assistant, tags.function);
    turn.answer = std::move(messages[at + 1].text);
  }
  if (conversation.turns.empty()) throw BadRow("the conversation is empty");
}

// LLaMA-Factory's `openai` formatting adds to the system text.
void add_thinking_switch(Conversation& conversation) {
  std::string& system = conversation.system;
  const auto says = [&](const char* phrase) { return system.find(phrase) != std::string::npos; };
  if (conversation.tools.empty() && (says("detailed thinking on") || says("detailed thinking off"))) return;
  if (!system.empty()) system += '\n';
  if (conversation.tools.empty()) system += "detailed thinking off";
}

}  // namespace

Conversation read_conversation(const Json& row, const DataSource& source) {
  if (source.formatting == Formatting::kDetected) return detect_conversation(row, source.rules);
  const Columns& columns = source.columns;
  Conversation conversation{.system = optional_text(row, columns.system)};
  if (source.formatting == Formatting::kAlpaca) {
    read_alpaca(row, columns, conversation);
  } else {
    read_sharegpt(row, source, conversation);
  }
  if (const Json& tools = field(row, columns.tools); !is_blank(tools)) {
    conversation.tools = tools.is_string() ? tools.get<std::string>() : python_json(tools);
  }
  if (source.formatting == Formatting::kOpenAi) add_thinking_switch(conversation);
  return conversation;
}

}  // namespace shardfit
