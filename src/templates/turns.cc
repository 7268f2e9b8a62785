#include "templates/turns.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <unordered_map>

#include "base/text.h"
#include "rows/json_value.h"
#include "rows/texts.h"
#include "templates/transcript.h"

namespace shardfit {
namespace {

// Results go by position once their ids are gone, so a full set of them is put in the order of its calls.
void sort_results(const std::vector<ToolCall>& calls, std::span<Message> following) {
  if (calls.size() < 2 || following.size() < calls.size()) return;
  const std::span<Message> results = following.first(calls.size());
  std::unordered_map<std::string, std::size_t> places;
  for (const ToolCall& call : calls) places.emplace(call.id, places.size());
  const auto has_place = [&](const Message& result) {
    return result.role == kToolRole && places.contains(result.call_id);
  };
  if (places.contains("") || !std::ranges::all_of(results, has_place)) return;
  std::ranges::stable_sort(results, {}, [&](const Message& result) { return places.at(result.call_id); });
}

std::string trimmed_answer(std::string_view text, const ThoughtWords& words) {
  text = strip_spaces(text);
  const std::size_t close = text.find(words.close_mark());
  if (!text.starts_with(words.open_mark()) || close == std::string_view::npos) return std::string(text);
  std::string_view rest = text.substr(close + words.close_mark().size());
  while (rest.starts_with('\n')) rest.remove_prefix(1);
  const std::string_view reasoning = strip_spaces(text.substr(0, close).substr(words.open_mark().size()));
  return std::string(words.open).append(reasoning).append(words.close).append(rest);
}

void add_answer(const Message& message, const ChatTemplate& chat, ChatTurn& turn) {
  if (chat.assembly != Assembly::kJoined) refuse_weight(message);
  std::vector<AnswerPart>& parts = turn.answer;
  std::string text = text_with_thought(message, chat.thought);
  if (chat.trims_messages) text = trimmed_answer(text, chat.thought);
  if (!text.empty() || message.calls.empty()) {
    const bool adjoins = parts.empty() || (parts.back().is_call && chat.assembly == Assembly::kJoined);
    if (!adjoins) text.insert(0, gap_between(parts.back().text, text));
    parts.push_back({std::move(text), /*is_call=*/false, message.loss, message.weight});
  }
  if (message.calls.empty()) return;
  std::string gap;
  if (!parts.empty() && parts.back().is_call) {
    gap = "\n";
  } else if (!parts.empty() && chat.trims_before_calls) {
    parts.back().text = std::string(strip_spaces(parts.back().text));
    if (!parts.back().text.empty()) gap = chat.before_calls;
  } else if (!parts.empty() && !trim(chat.thought.after(parts.back().text)).empty() &&
             (!message.calls_in_text || chat.trims_messages)) {
    gap = chat.before_calls;
  } else {
    turn.is_call = true;
  }
  parts.push_back({gap + spell_calls(chat.tool_style, message.calls), /*is_call=*/true, message.loss, message.weight});
}

void add_prompt(Message& message, const ChatTemplate& chat, ChatTurn& turn) {
  using Kind = PromptPart::Kind;
  Kind kind = message.role == kToolRole ? Kind::kResults : Kind::kUser;
  if (chat.trims_messages) message.text = std::string(strip_spaces(message.text));
  if (chat.quotes_results && kind == Kind::kResults) message.text = python_json(Json(message.text));
  if (message.is_system()) {
    if (chat.system_place == SystemPlace::kNowhere) throw BadRow(kNoPlaceForSystem);
    if (chat.system_place == SystemPlace::kFirstPrompt || chat.system_place == SystemPlace::kLastPrompt) {
      message.text = expand(chat.system.front().text, message.text);
    } else if (chat.system.front().text != "{x}") {  // Without markers it would run into its neighbours.
      kind = Kind::kSystem;
    }
  }
  if (turn.prompt.empty() || turn.prompt.back().kind != kind) {
    turn.prompt.push_back({kind, {std::move(message.text)}});
  } else if (kind == Kind::kResults) {
    turn.prompt.back().texts.push_back(std::move(message.text));
  } else {
    append_apart(turn.prompt.back().texts.front(), message.text);
  }
}

// LLaMA-Factory's `openai` formatting adds to the system text.
void add_thinking_switch(std::string& system, bool has_tools) {
  if (!has_tools && (contains(system, "detailed thinking on") || contains(system, "detailed thinking off"))) return;
  if (!system.empty()) system += '\n';
  if (!has_tools) system += "detailed thinking off";
}

Slots without_answer_header(Slots slots, const std::string& header) {
  std::string& last = slots.back().text;
  if (!last.ends_with(header)) return slots;
  last.resize(last.size() - header.size());
  if (last.empty()) slots.pop_back();
  return slots;
}

}  // namespace

void check_roles(const Conversation& conversation) {
  for (const Message& message : conversation.messages) {
    if (message.is_system() || message.is_answer() || message.role == kUserRole || message.role == kToolRole) continue;
    throw BadRow(fmt::format("a message has the unknown role {}", in_quotes(message.role, 30)));
  }
}

ChatTurns group_turns(Conversation conversation, const ChatTemplate& chat, const DataSettings& settings) {
  check_roles(conversation);
  ChatTurns grouped;
  if (!conversation.tools.empty() || conversation.lists_no_tools) grouped.tools = std::move(conversation.tools);
  std::span<Message> rest = conversation.messages;
  std::string system;
  for (; !rest.empty() && rest.front().is_system(); rest = rest.subspan(1)) append_apart(system, rest.front().text);
  if (chat.trims_messages) system = std::string(strip_spaces(system));
  if (conversation.thinking_switch) add_thinking_switch(system, grouped.tools.has_value());
  const bool is_given = rest.size() < conversation.messages.size() && settings.rules.empty_system_counts;
  if (is_given || !system.empty()) grouped.system = std::move(system);

  std::vector<ChatTurn>& turns = grouped.turns;
  for (; !rest.empty(); rest = rest.subspan(1)) {
    Message& message = rest.front();
    if (!message.is_answer()) {
      if (turns.empty() || !turns.back().answer.empty()) turns.emplace_back();
      add_prompt(message, chat, turns.back());
      continue;
    }
    if (turns.empty()) turns.push_back({.prompt = {{.texts = {""}}}});
    if (!settings.enable_thinking && settings.rules.drops_unwanted_thoughts) message.reasoning.clear();
    add_answer(message, chat, turns.back());
    sort_results(message.calls, rest.subspan(1));
  }
  if (turns.empty()) throw BadRow("the conversation is empty");
  return grouped;
}

void for_each_frame(const ChatTurn& turn, const ChatTemplate& chat,
                    const std::function<void(const Slots&, std::string_view)>& add) {
  for (const PromptPart& part : turn.prompt) {
    const bool is_last = &part == &turn.prompt.back();
    const std::string text = join(part.texts, chat.between_results);
    if (part.kind == PromptPart::Kind::kSystem) {
      add(chat.system, text);
      if (is_last) add({chat.answer_header}, "");
      continue;
    }
    const Slots& frame = part.kind == PromptPart::Kind::kResults ? chat.observation : chat.user;
    is_last ? add(frame, text) : add(without_answer_header(frame, chat.answer_header), text);
  }
}

}  // namespace shardfit
