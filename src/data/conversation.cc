#include "data/conversation.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "data/json_value.h"

namespace shardfit {
namespace {

std::string required_text(const Json& object, const std::string& field) {
  const Json& value = member(object, field);
  if (!value.is_string()) {
    throw BadRow(fmt::format("{} is {}", in_quotes(field), value.is_null() ? "missing or null" : "not text"));
  }
  return value.get<std::string>();
}

bool has_value(const Json& row, const std::string& field) { return !field.empty() && !is_blank(member(row, field)); }

std::string optional_text(const Json& row, const std::string& field) {
  return has_value(row, field) ? required_text(row, field) : "";
}

void read_alpaca(const Json& row, const Columns& columns, Conversation& conversation) {
  conversation.system = optional_text(row, columns.system);
  if (has_value(row, columns.history)) {
    const Json& history = member(row, columns.history);
    for (const Json& pair : history) {  // Something that is no container yields itself.
      if (!history.is_array() || !pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
        throw BadRow(fmt::format("{} is not a list of [prompt, answer] pairs", in_quotes(columns.history)));
      }
      conversation.turns.push_back({pair[0].get<std::string>(), pair[1].get<std::string>()});
    }
  }
  std::string prompt = optional_text(row, columns.prompt);
  const std::string query = optional_text(row, columns.query);
  if (!prompt.empty() && !query.empty()) prompt += '\n';
  conversation.turns.push_back({prompt + query, required_text(row, columns.response)});
}

// Whether the message has the `other` role, where it must have that or the `usual` one.
bool has_other_role(const Json& message, const Tags& tags, const std::string& usual, const std::string& other) {
  const std::string role = required_text(message, tags.role);
  if (!other.empty() && role == other) return true;
  if (role == usual) return false;
  throw BadRow(fmt::format("a message has the role {} where {} is due", in_quotes(role, 30), in_quotes(usual)));
}

void read_sharegpt(const Json& row, const Columns& columns, const Tags& tags, Conversation& conversation) {
  const Json& messages = member(row, columns.messages);
  if (!messages.is_array()) throw BadRow(fmt::format("{} is missing or not a list", in_quotes(columns.messages)));
  const bool opens_with_system =
      !messages.empty() && !tags.system.empty() && required_text(messages[0], tags.role) == tags.system;
  conversation.system =
      opens_with_system ? optional_text(messages[0], tags.content) : optional_text(row, columns.system);
  for (std::size_t at = opens_with_system ? 1 : 0; at < messages.size(); at += 2) {
    Turn& turn = conversation.turns.emplace_back();
    turn.prompt_is_observation = has_other_role(messages[at], tags, tags.user, tags.observation);
    turn.prompt = required_text(messages[at], tags.content);
    if (at + 1 == messages.size()) throw BadRow("the last message has no answer");
    turn.answer_is_call = has_other_role(messages[at + 1], tags, tags.assistant, tags.function);
    turn.answer = required_text(messages[at + 1], tags.content);
  }
  if (conversation.turns.empty()) throw BadRow("the conversation is empty");
}

}  // namespace

Conversation read_conversation(const Json& row, const DataSource& source) {
  const Columns& columns = source.columns;
  Conversation conversation;
  if (source.formatting == Formatting::kAlpaca) {
    read_alpaca(row, columns, conversation);
  } else {
    read_sharegpt(row, columns, source.tags, conversation);
  }
  if (has_value(row, columns.tools)) {
    const Json& tools = member(row, columns.tools);
    conversation.tools = tools.is_string() ? tools.get<std::string>() : python_json(tools);
  }
  return conversation;
}

}  // namespace shardfit
