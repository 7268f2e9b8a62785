#include "generate/dialogue.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "generate/prompts.h"

namespace shardfit {
namespace {

DataSettings for_questions(DataSettings settings) {
  settings.as_questions = true;
  return settings;
}

}  // namespace

// A template closes the prompt with an empty thought unless the answer has one.
Dialogue::Dialogue(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& facts,
                   const ModelSpec& spec, bool asks_for_thoughts)
    : tokenizer_(tokenizer),
      spec_(spec),
      stand_in_(settings.enable_thinking ? "<think>x" : "x"),
      template_arguments_(asks_for_thoughts ? R"({"enable_thinking": true})" : ""),
      encoder_(for_questions(settings), tokenizer, facts, std::numeric_limits<int32_t>::max()) {}

std::vector<int32_t> Dialogue::encode(int64_t first_turn, const std::string& message) const {
  Conversation conversation{.template_arguments = template_arguments_};
  for (const Exchange& turn : std::span(turns_).subspan(first_turn)) {
    conversation.messages.insert(conversation.messages.end(),
                                 {user_message(turn.prompt), assistant_message(turn.answer)});
  }
  conversation.messages.insert(conversation.messages.end(), {user_message(message), assistant_message(stand_in_)});
  EncodedRow row;
  try {
    row = std::move(encoder_.encode(std::move(conversation)).front());
  } catch (const BadRow& cause) {
    throw UserError(fmt::format("the conversation cannot be put to the model, because {}.", cause.what()));
  }
  row.ids.resize(split_at_last_answer(row.ids, row.labels, spec_).prompt.size());
  if (row.ids.empty()) throw UserError("the message has no token.");
  if (const int32_t largest = std::ranges::max(row.ids); largest >= spec_.vocabulary) {
    throw UserError(fmt::format("the model has no embedding for the token {}. Leave it out.",
                                in_quotes(tokenizer_.token_of(largest).value_or(""))));
  }
  return std::move(row.ids);
}

Dialogue::Prompt Dialogue::ask(const std::string& message, int64_t context, int64_t answer_tokens) {
  Prompt prompt{encode(0, message)};
  if (std::ssize(prompt.ids) + std::clamp<int64_t>(context / 4, 1, answer_tokens) > context) {
    // All that stays has new positions and is computed anew, so room is made for several turns at once.
    while (prompt.forgotten < std::ssize(turns_) && std::ssize(prompt.ids) > context / 2) {
      prompt.ids = encode(++prompt.forgotten, message);
    }
  }
  if (std::ssize(prompt.ids) >= context) {
    throw UserError(fmt::format(
        "with the template the message has {}, and the context holds {} with the answer. Shorten it, or raise "
        "--max_length.",
        counted(std::ssize(prompt.ids), "token"), with_commas(context)));
  }
  turns_.erase(turns_.begin(), turns_.begin() + prompt.forgotten);
  turns_.push_back({.prompt = message});
  return prompt;
}

void Dialogue::answered(std::string text) { turns_.back().answer = std::move(text); }

}  // namespace shardfit
