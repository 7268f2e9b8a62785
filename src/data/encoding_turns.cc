// Rows made of a prompt and an answer for each turn: LLaMA-Factory's, and ChatGLM-6B's.
#include <algorithm>

#include "data/encoding_rules.h"

namespace shardfit {
namespace {

using Ids = std::vector<int32_t>;

// Shares `room` tokens between a prompt and its answer. One that takes under half is kept whole; otherwise both are
// cut in proportion. Each keeps its start. Returns whether anything was cut.
bool cut_to_fit(Ids& prompt, Ids& answer, int64_t room) {
  const int64_t prompt_size = std::ssize(prompt);
  const int64_t answer_size = std::ssize(answer);
  if (prompt_size + answer_size < room) return false;
  if (2 * answer_size >= room && answer_size > 0) {
    const double share = static_cast<double>(answer_size) / static_cast<double>(prompt_size + answer_size);
    const int64_t cap = 2 * prompt_size < room ? room - prompt_size : static_cast<int64_t>(room * share);
    answer.resize(std::min(answer_size, cap));
  }
  prompt.resize(std::min(prompt_size, room - std::ssize(answer)));
  return std::ssize(prompt) < prompt_size || std::ssize(answer) < answer_size;
}

void add(EncodedRow& row, const Ids& ids, bool learned) {
  row.ids.insert(row.ids.end(), ids.begin(), ids.end());
  if (learned) row.labels.insert(row.labels.end(), ids.begin(), ids.end());
  row.labels.resize(row.ids.size(), kNoLabel);
}

std::string without_thoughts(std::string_view text) {
  std::string rest;
  for (std::size_t open = 0; (open = text.find(kThoughtOpen)) != std::string_view::npos;) {
    const std::size_t close = text.find(kThoughtClose, open + kThoughtOpen.size());
    if (close == std::string_view::npos) break;
    rest += text.substr(0, open);
    text.remove_prefix(close + kThoughtClose.size());
  }
  rest += text;
  rest.erase(0, rest.find_first_not_of('\n'));
  return rest;
}

// Leaves one prompt and one answer, with its calls spelled out.
void flatten(Turn& turn, const ChatTemplate& chat) {
  for (const std::string& result : turn.more_results) turn.prompt.append(chat.between_results).append(result);
  if (turn.answer_is_call) turn.answer = spell_calls(chat.tool_style, turn.answer);
  bool after_call = turn.answer_is_call;
  for (const AnswerPart& part : turn.more_answers) {
    if (part.loss.value_or(true) != turn.loss.value_or(true)) {
      throw BadRow("the messages of one answer differ in \"loss\", which this template cannot express");
    }
    if (after_call && part.is_call) turn.answer += '\n';
    turn.answer += part.is_call ? spell_calls(chat.tool_style, part.text) : part.text;
    after_call = part.is_call;
  }
}

// With the tools. Empty if the row has no system part.
std::optional<std::string> system_text(const Conversation& conversation, const ChatTemplate& chat) {
  const bool own = conversation.system_given || !conversation.system.empty();
  std::string text = own ? conversation.system : chat.default_system;
  if (!conversation.tools.empty()) return text + describe_tools(chat.tool_style, conversation.tools);
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

// Returns, for each turn, whether its answer is to get an empty thought. Also for turns that will be cut, so that
// whether a row is bad does not depend on the cutoff.
std::vector<bool> prepare_answers(const EncodingRules& rules, std::vector<Turn>& turns) {
  std::vector<bool> gets_thought(turns.size());
  for (std::size_t round = 0; round < turns.size(); ++round) {
    std::string& answer = turns[round].answer;
    if (rules.chat.thinking != Thinking::kNone) {
      const bool is_history = rules.settings.mask_history && round + 1 < turns.size();
      if (is_history || !rules.settings.enable_thinking) answer = without_thoughts(answer);
      gets_thought[round] =
          !is_history && answer.find("<think>") == std::string::npos && answer.find("</think>") == std::string::npos;
    }
    flatten(turns[round], rules.chat);
  }
  return gets_thought;
}

}  // namespace

Unstripping::Unstripping(const Tokenizer& tokenizer, const ChatTemplate& chat) {
  const auto count_ids = [&tokenizer](const std::string& text) {
    Ids ids;
    tokenizer.encode(text, ids);
    return ids.size();
  };
  const SpecialTokens& special = tokenizer.special_tokens();
  for (const std::string& stop : chat.stops) {
    const bool is_added_anew = !chat.replaces_eos || stop != chat.stops.front() || stop != special.eos;
    if (is_added_anew && count_ids(stop + "\n") == 1) tokens_.push_back(stop);
  }
  for (const std::string* token : {&special.bos, &special.eos}) {
    if (count_ids(*token) == 1 && count_ids(*token + "\n") > 1) stand_in_ = *token;
  }
}

void Unstripping::encode(const Tokenizer& tokenizer, std::string_view text, Ids& ids) const {
  if (tokens_.empty()) return tokenizer.encode(text, ids);
  const auto ends_at = [&](std::size_t at) {
    return std::ranges::any_of(tokens_, [&](const std::string& token) { return text.substr(0, at).ends_with(token); });
  };
  for (std::size_t begin = 0, end = 0; begin < text.size(); begin = end) {
    for (++end; end < text.size() && !ends_at(end);) ++end;
    const bool stands_in = begin > 0 && !stand_in_.empty();
    const int64_t first = std::ssize(ids);
    std::string piece = stands_in ? stand_in_ : "";
    tokenizer.encode(piece.append(text.substr(begin, end - begin)), ids);
    if (stands_in) ids.erase(ids.begin() + first);
  }
}

EncodedRow encode_turns(const EncodingRules& rules, Conversation conversation, int64_t room) {
  const ChatTemplate& chat = rules.chat;
  const DataSettings& settings = rules.settings;
  std::vector<Turn>& turns = conversation.turns;
  const std::vector<bool> gets_thought = prepare_answers(rules, turns);
  const std::optional<std::string> system = system_text(conversation, chat);
  const bool is_inline = chat.system_place == SystemPlace::kFirstPrompt;
  if (system && is_inline) turns.front().prompt.insert(0, expand(chat.system.front().text, *system));

  // With mask_history the room is spent from the last turn backwards.
  const int64_t count = std::ssize(turns);
  std::vector<EncodedRow> kept;
  EncodedRow row;
  if (chat.efficient_eos) --room;
  for (int64_t step = 0; step < count && room > 0; ++step) {
    const int64_t round = settings.mask_history ? count - 1 - step : step;
    const Turn& turn = turns[round];
    Ids prompt;
    Ids answer;
    if (round == 0) rules.append(chat.prefix, "", round, prompt);
    if (round == 0 && system && !is_inline) rules.append(chat.system, *system, round, prompt);
    rules.append(turn.prompt_is_observation ? chat.observation : chat.user, turn.prompt, round, prompt);
    if (!conversation.ends_with_user || round + 1 < count) {
      if (gets_thought[round]) rules.tokenizer.encode(kEmptyThought, settings.enable_thinking ? answer : prompt);
      rules.append(turn.answer_is_call ? chat.call : chat.assistant, turn.answer, round, answer);
    }
    row.cut |= cut_to_fit(prompt, answer, room);
    room -= std::ssize(prompt) + std::ssize(answer);

    EncodedRow& piece = kept.emplace_back();
    add(piece, prompt, settings.train_on_prompt);
    if (chat.efficient_eos && step > 0 && !prompt.empty()) piece.labels.front() = rules.eos_id();
    add(piece, answer, turn.loss.value_or(!settings.mask_history || step == 0));
  }
  row.cut |= std::ssize(kept) < count;
  if (settings.mask_history) std::ranges::reverse(kept);
  for (const EncodedRow& piece : kept) {
    row.ids.insert(row.ids.end(), piece.ids.begin(), piece.ids.end());
    row.labels.insert(row.labels.end(), piece.labels.begin(), piece.labels.end());
  }
  if (chat.efficient_eos) add(row, {rules.eos_id()}, true);
  return row;
}

EncodedRow encode_one_prefix(const EncodingRules& rules, Conversation conversation, int64_t room) {
  const ChatTemplate& chat = rules.chat;
  std::vector<Turn>& turns = conversation.turns;
  prepare_answers(rules, turns);
  const std::optional<std::string> system = system_text(conversation, chat);
  std::string history = system ? expand(chat.system.front().text, *system) : "";
  for (int64_t round = 0; round < std::ssize(turns); ++round) {
    history += turns.size() == 1 ? turns[round].prompt : expand(chat.user.front().text, turns[round].prompt, round);
    if (round + 1 < std::ssize(turns)) history.append(turns[round].answer).append(chat.separator.front().text);
  }

  Ids prompt;
  Ids mask;
  Ids start;
  Ids answer;
  Ids end;
  rules.tokenizer.encode(history, prompt);
  rules.append({chat.assistant.front()}, "", 0, mask);
  rules.append({chat.assistant.back()}, "", 0, start);
  if (!conversation.ends_with_user) {
    rules.tokenizer.encode(turns.back().answer, answer);
    rules.append(chat.suffix, "", 0, end);
  }
  room -= std::ssize(mask) + std::ssize(start) + std::ssize(end);
  EncodedRow row;
  row.cut = room <= 0 || cut_to_fit(prompt, answer, room);
  if (room <= 0) return row;
  const bool learned = !conversation.ends_with_user && turns.back().loss.value_or(true);
  add(row, prompt, false);
  add(row, mask, false);
  for (const Ids* ids : {&start, &answer, &end}) add(row, *ids, learned);
  return row;
}

}  // namespace shardfit
