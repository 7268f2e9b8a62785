// A conversation as a named template takes it: a system text, then prompts and answers in turn.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "rows/conversation.h"
#include "templates/chat_template.h"

namespace shardfit {

// What shares one frame of the template.
struct PromptPart {
  enum class Kind { kUser, kResults, kSystem };
  Kind kind = Kind::kUser;
  std::vector<std::string> texts;  // One, or the results of several calls in the order of the calls.
};

// The parts of an answer follow each other directly: each opens with what goes between.
struct AnswerPart {
  std::string text;  // Calls are spelled out.
  bool is_call = false;
  std::optional<bool> loss;
  std::optional<float> weight;
};

struct ChatTurn {
  std::vector<PromptPart> prompt;  // Never empty: an answer to nothing has a prompt without text.
  std::vector<AnswerPart> answer;  // Only the last turn may have none.
  bool is_call = false;            // The answer takes the template's frame for calls.

  std::string& opening() { return prompt.front().texts.front(); }
  bool is_marked() const { return !answer.empty() && answer.back().loss == false; }  // Then its end is not learned.
};

struct ChatTurns {
  std::optional<std::string> system;  // Unset: the template's default applies.
  std::optional<std::string> tools;   // The conversation's. Empty if it lists none.
  std::vector<ChatTurn> turns;        // At least one.
};

// Throws BadRow for a role that no named template has.
void check_roles(const Conversation& conversation);

// `chat` is fitted. Throws BadRow.
ChatTurns group_turns(Conversation conversation, const ChatTemplate& chat, const DataSettings& settings);

// Calls `add` with the slots and the text of each frame of the prompt. Only the last has the answer's header.
void for_each_frame(const ChatTurn& turn, const ChatTemplate& chat,
                    const std::function<void(const Slots&, std::string_view)>& add);

}  // namespace shardfit
