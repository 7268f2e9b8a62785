#include "data/messages.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "data/json_value.h"
#include "data/row_fields.h"

namespace shardfit {
namespace {

using namespace std::string_view_literals;
using Role = Message::Role;

constexpr std::array kRoleKeys = {"role"sv, "from"sv};
constexpr std::array kTextKeys = {"value"sv, "content"sv};
constexpr std::array kUserRoles = {"user"sv, "human"sv};
constexpr std::array kAssistantRoles = {"assistant"sv, "gpt"sv, "bot"sv};
constexpr std::array kSystemRoles = {"system"sv, "developer"sv};
constexpr std::array kCallRoles = {"tool_call"sv, "function_call"sv};
constexpr std::array kResultRoles = {"tool"sv,        "tool_response"sv, "function_response"sv,
                                     "observation"sv, "observations"sv,  "function"sv};

Role role_of(const Json& message) {
  std::string name = as_text(first_field(message, kRoleKeys), "role");
  std::ranges::replace(name, '-', '_');
  const auto among = [&](Names names) {
    return std::ranges::any_of(names, [&](std::string_view each) { return same_name(name, each); });
  };
  if (among(kUserRoles)) return Role::kUser;
  if (among(kAssistantRoles)) return Role::kAssistant;
  if (among(kSystemRoles)) return Role::kSystem;
  if (among(kCallRoles)) return Role::kCall;
  if (among(kResultRoles)) return Role::kResult;
  throw BadRow(fmt::format("a message has the unknown role {}", in_quotes(name, 30)));
}

// OpenAI's way to say that an answer is not to be learned.
bool is_weightless(const Json& message) { return member(message, "weight") == 0 || member(message, "weight") == false; }

std::optional<bool> loss_of(const Json& message, DataRules rules) {
  if (const Json& scale = member(message, "loss_scale"); !scale.is_null() && scale != 1) {
    if (scale == 0) return false;
    throw BadRow(R"(a message has a "loss_scale" other than 0 or 1, and tokens cannot be weighted)");
  }
  const Json& loss = member(message, "loss");
  if (loss.is_null() && rules == DataRules::kSwift && is_weightless(message)) return false;
  if (loss.is_null()) return std::nullopt;
  if (!loss.is_boolean() && !loss.is_number()) throw BadRow(R"(a message's "loss" is not true or false)");
  return loss != false && loss != 0;
}

std::string call_text(const Json& call) {
  const Json& function = call.contains("function") ? member(call, "function") : call;
  Json spelled;
  spelled["name"] = required_text(function, "name");
  Json& arguments = spelled["arguments"] =
      function.contains("arguments") ? member(function, "arguments") : Json::object();
  try {
    if (arguments.is_string()) arguments = parse_data_json(arguments.get<std::string>());
  } catch (const JsonFault&) {
    return python_json(spelled);  // Arguments that are not JSON stay text.
  }
  return python_json(spelled);
}

// Results go by position once their ids are gone, so a full set of them is put in the order of its calls.
void sort_results(const Json& calls, std::span<const Json*> following) {
  if (following.size() < calls.size() || calls.size() > kMaxJsonKeys) return;
  const auto results = following.first(calls.size());
  std::vector<const Json*> sorted;
  for (const Json& call : calls) {
    const Json& id = member(call, "id");
    const auto result =
        std::ranges::find_if(results, [&](const Json* each) { return member(*each, "tool_call_id") == id; });
    if (id.is_null() || result == results.end() || std::ranges::count(sorted, *result) > 0) return;
    sorted.push_back(*result);
  }
  std::ranges::copy(sorted, results.begin());
}

void add_as_swift(std::span<Message> messages, Conversation& conversation) {
  std::vector<Turn>& turns = conversation.turns;
  bool answered = true;
  for (Message& message : messages) {
    const bool is_result = message.role == Role::kResult;
    if (message.role == Role::kSystem) throw UnusableRow("a system message is not the first");
    if (message.role == Role::kAssistant || message.role == Role::kCall) {
      const bool is_call = message.role == Role::kCall;
      if (answered && !turns.empty()) {
        turns.back().more_answers.push_back({std::move(message.text), is_call, message.loss});
        continue;
      }
      Turn& turn = turns.empty() ? turns.emplace_back() : turns.back();
      turn.answer = std::move(message.text);
      turn.answer_is_call = is_call;
      turn.loss = message.loss;
      answered = true;
    } else if (answered) {
      turns.push_back({.prompt = std::move(message.text), .prompt_is_observation = is_result});
      answered = false;
    } else if (turns.back().prompt_is_observation != is_result) {
      throw UnusableRow("a user message and a tool's result have no answer between them");
    } else if (is_result) {
      turns.back().more_results.push_back(std::move(message.text));
    } else {
      turns.back().prompt += message.text;
    }
  }
  conversation.ends_with_user = !answered;
}

// As its `openai` formatting does: calls stand in for the text beside them, and results are joined.
void join_as_llama_factory(Turn& turn) {
  for (const std::string& result : turn.more_results) turn.prompt.append(kBetweenResults).append(result);
  if (turn.loss == false) throw BadRow(R"(a message sets "loss", which only `shardfit sft` honours)");
  if (!turn.more_answers.empty()) {
    std::vector<std::string> calls;
    if (turn.answer_is_call) calls.push_back(turn.answer);
    for (const AnswerPart& part : turn.more_answers) {
      if (!part.is_call) throw BadRow("two messages of the assistant follow each other");
      calls.push_back(part.text);
    }
    turn.answer = "[" + join(calls) + "]";
    turn.answer_is_call = true;
  }
  turn.more_results.clear();
  turn.more_answers.clear();
  turn.loss.reset();
}

}  // namespace

std::vector<Message> read_messages(const Json& list, DataRules rules) {
  std::vector<const Json*> items;
  items.reserve(list.size());
  for (const Json& item : list) items.push_back(&item);
  std::vector<Message> messages;
  for (std::size_t at = 0; at < items.size(); ++at) {
    const Json& item = *items[at];
    if (first_field(item, kRoleKeys).is_null() && !first_field(item, kUserRoles).is_null()) {
      messages.push_back({Role::kUser, as_text(first_field(item, kUserRoles), "user")});
      messages.push_back({Role::kAssistant, as_text(first_field(item, kAssistantRoles), "assistant")});
      continue;
    }
    const Role role = role_of(item);
    const Json& content = first_field(item, kTextKeys);
    const Json& calls = member(item, "tool_calls");
    const bool has_calls = role == Role::kAssistant && !is_blank(calls);
    if (has_calls && !calls.is_array()) throw BadRow(R"("tool_calls" is not a list)");
    if (!has_calls || !is_blank(content)) {
      const bool is_data = (role == Role::kCall || role == Role::kResult) && content.is_structured();
      messages.push_back({role, is_data ? python_json(content) : as_text(content, "content"), loss_of(item, rules)});
    }
    if (!has_calls) continue;
    for (const Json& call : calls) messages.push_back({Role::kCall, call_text(call), loss_of(item, rules)});
    sort_results(calls, std::span(items).subspan(at + 1));
  }
  return messages;
}

void remark_on_messages(const Json& list, DataRules rules, std::vector<std::string>& remarks) {
  const auto has_odd_weight = [](const Json& message) {
    const Json& weight = member(message, "weight");
    return !is_blank(weight) && weight != 1 && weight != true && !is_weightless(message);
  };
  const auto has_reasoning = [](const Json& message) { return !is_blank(member(message, "reasoning_content")); };
  if (rules != DataRules::kSwift && std::any_of(list.begin(), list.end(), is_weightless)) {
    remarks.emplace_back(R"(a message is learned although its "weight" is 0, which only `shardfit sft` honours)");
  }
  if (std::any_of(list.begin(), list.end(), has_odd_weight)) {
    remarks.emplace_back(R"(a message's "weight" is not the number 0 or 1, and is not read)");
  }
  if (std::any_of(list.begin(), list.end(), has_reasoning)) {
    remarks.emplace_back(
        R"(a message's "reasoning_content" is not read; to train on it, put it into the answer, within <think> tags)");
  }
}

void add_messages(std::vector<Message> messages, DataRules rules, Conversation& conversation) {
  std::span<Message> rest = messages;
  if (!rest.empty() && rest.front().role == Role::kSystem) {
    conversation.system = std::move(rest.front().text);
    conversation.system_given = rules == DataRules::kSwift;
    rest = rest.subspan(1);
  }
  if (rest.empty()) throw BadRow("the conversation is empty");
  add_as_swift(rest, conversation);
  if (rules == DataRules::kLlamaFactory) std::ranges::for_each(conversation.turns, join_as_llama_factory);
}

}  // namespace shardfit
