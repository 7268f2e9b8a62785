#include "templates/transcript.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "rows/json_value.h"
#include "rows/texts.h"
#include "templates/tools.h"

namespace shardfit {
namespace {

std::vector<Message> with_neighbours_joined(const std::vector<Message>& messages) {
  std::vector<Message> joined;
  for (const Message& message : messages) {
    if (joined.empty() || joined.back().role != message.role || message.role == kToolRole) {
      joined.push_back(message);
      continue;
    }
    Message& last = joined.back();
    if ((last.loss == false) != (message.loss == false)) {
      throw BadRow("only one of two answers in a row is learned, and the template needs them as one");
    }
    append_apart(last.text, message.text);
    append_apart(last.reasoning, message.reasoning);
    last.calls.insert(last.calls.end(), message.calls.begin(), message.calls.end());
  }
  return joined;
}

Json call_as_json(const ToolCall& call) {
  Json item = Json::object();
  if (!call.id.empty()) item["id"] = call.id;
  item["type"] = "function";
  item["function"]["name"] = call.name;
  item["function"]["arguments"] = parse_data_json(call.arguments);
  return item;
}

Json message_as_json(const Message& message) {
  std::string content = message.text;
  if (message.calls_in_text) content.erase(content.find_last_not_of(" \t\n\r") + 1);  // The template has its own gap.
  JsonMembers members;
  members.emplace_back("role", message.role);
  members.emplace_back("content", std::move(content));
  if (!message.reasoning.empty()) members.emplace_back("reasoning_content", message.reasoning);
  if (!message.name.empty()) members.emplace_back("name", message.name);
  if (!message.call_id.empty()) members.emplace_back("tool_call_id", message.call_id);
  if (!message.calls.empty()) {
    Json& calls = members.emplace_back("tool_calls", Json::array()).second;
    for (const ToolCall& call : message.calls) calls.push_back(call_as_json(call));
  }
  if (!message.extra.empty()) {
    Json extra = parse_data_json(message.extra);
    for (auto& [key, value] : extra.get_ref<Json::object_t&>()) members.emplace_back(key, std::move(value));
  }
  return object_of(std::move(members));
}

}  // namespace

Transcript transcript_of(const Conversation& conversation, const TranscriptStyle& style) {
  Transcript transcript{.tools = "null",
                        .arguments = conversation.template_arguments.empty() ? "{}" : conversation.template_arguments};
  Json messages = Json::array();
  const auto add_all = [&](const std::vector<Message>& all) {
    for (const Message& message : all) {
      messages.push_back(message_as_json(message));
      transcript.loss.push_back(message.loss);
    }
  };
  style.joins_neighbours ? add_all(with_neighbours_joined(conversation.messages)) : add_all(conversation.messages);
  transcript.messages = python_json(messages);
  if (!conversation.tools.empty()) {
    Json tools = parse_data_json(conversation.tools);
    for (Json& tool : tools) tool = wrapped_tool(tool);
    transcript.tools = python_json(tools);
  }
  return transcript;
}

std::string text_with_thought(const Message& answer, const ThoughtWords& words) {
  std::string_view reasoning = answer.reasoning;
  if (reasoning.empty()) return answer.text;
  reasoning.remove_prefix(std::min(reasoning.find_first_not_of('\n'), reasoning.size()));
  reasoning = reasoning.substr(0, reasoning.find_last_not_of('\n') + 1);
  return std::string(words.open).append(reasoning).append(words.close).append(answer.text);
}

}  // namespace shardfit
