#include "data/encoding.h"

#include <algorithm>

namespace shardfit {
namespace {

// Shares `room` tokens between a prompt and its answer. One that takes under half is kept whole; otherwise both are
// cut in proportion. Each keeps its start.
void cut_to_fit(std::vector<int32_t>& prompt, std::vector<int32_t>& answer, int64_t room) {
  const int64_t prompt_size = std::ssize(prompt);
  const int64_t answer_size = std::ssize(answer);
  if (2 * answer_size >= room) {
    const double share = static_cast<double>(answer_size) / static_cast<double>(prompt_size + answer_size);
    const int64_t cap = 2 * prompt_size < room ? room - prompt_size : static_cast<int64_t>(room * share);
    answer.resize(std::min(answer_size, cap));
  }
  prompt.resize(std::min(prompt_size, room - std::ssize(answer)));
}

}  // namespace

EncodedRow encode_conversation(Conversation conversation, const ChatTemplate& chat, const Tokenizer& tokenizer,
                               int64_t cutoff) {
  // Also for turns that will be cut, so that whether a row is bad does not depend on the cutoff.
  for (Turn& turn : conversation.turns) {
    if (turn.answer_is_call) turn.answer = spell_calls(chat.tool_style, turn.answer);
  }

  // System, prompt and answer are tokenised apart, so no token spans two of them.
  std::vector<int32_t> prompt;
  std::vector<int32_t> answer;
  if (chat.starts_with_bos) tokenizer.encode(tokenizer.special_tokens().bos, prompt);
  std::string system = conversation.system.empty() ? chat.default_system : conversation.system;
  if (!conversation.tools.empty()) system += describe_tools(chat.tool_style, conversation.tools);
  if (!system.empty() || !conversation.tools.empty()) tokenizer.encode(chat.system.around(system), prompt);

  EncodedRow row;
  for (const Turn& turn : conversation.turns) {
    const int64_t room = cutoff - std::ssize(row.ids);
    if (room <= 0) {
      row.cut = true;
      break;
    }
    const Frame& frame = turn.prompt_is_observation ? chat.observation : chat.user;
    tokenizer.encode(frame.around(turn.prompt) + chat.answer_header, prompt);
    tokenizer.encode(turn.answer + chat.answer_end, answer);
    const std::size_t whole = prompt.size() + answer.size();
    cut_to_fit(prompt, answer, room);
    row.cut |= prompt.size() + answer.size() < whole;

    row.ids.insert(row.ids.end(), prompt.begin(), prompt.end());
    row.labels.resize(row.ids.size(), kNoLabel);
    row.ids.insert(row.ids.end(), answer.begin(), answer.end());
    row.labels.insert(row.labels.end(), answer.begin(), answer.end());
    prompt.clear();
    answer.clear();
  }
  if (count_targets(row.labels) == 0) throw BadRow("`cutoff_len` leaves no token of an answer");
  return row;
}

}  // namespace shardfit
