// Rows made of a prompt and an answer for each turn: LLaMA-Factory's, and ChatGLM-6B's.
#include <algorithm>

#include "base/text.h"
#include "templates/answered_rows.h"
#include "templates/encoding_rules.h"
#include "templates/turns.h"

namespace shardfit {
namespace {

using Ids = std::vector<int32_t>;

// Each keeps its start. Returns whether anything was cut.
bool cut_to_fit(Ids& prompt, Ids& answer, int64_t room) {
  const TurnSizes whole{std::ssize(prompt), std::ssize(answer)};
  const TurnSizes kept = share_room(whole, room);
  prompt.resize(kept.prompt);
  answer.resize(kept.answer);
  return kept.prompt < whole.prompt || kept.answer < whole.answer;
}

void add(EncodedRow& row, const Ids& ids, bool learned) {
  row.ids.insert(row.ids.end(), ids.begin(), ids.end());
  if (learned) row.labels.insert(row.labels.end(), ids.begin(), ids.end());
  row.labels.resize(row.ids.size(), kNoLabel);
}

std::string without_thoughts(std::string_view text, const ThoughtWords& words) {
  std::string rest;
  for (std::size_t open = 0; (open = text.find(words.open)) != std::string_view::npos;) {
    const std::size_t close = text.find(words.close, open + words.open.size());
    if (close == std::string_view::npos) break;
    rest += text.substr(0, open);
    text.remove_prefix(close + words.close.size());
  }
  rest += text;
  rest.erase(0, rest.find_first_not_of('\n'));
  return rest;
}

// With the tools. Empty if the row has no system part.
std::optional<std::string> system_text(const ChatTurns& grouped, const ChatTemplate& chat) {
  std::string text = grouped.system.value_or(chat.default_system);
  if (grouped.tools) return text + describe_tools(chat.tool_style, *grouped.tools);
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

// Takes out the thoughts that the job does not want, and returns whether the answer is to get an empty one.
bool prepare_thoughts(const EncodingRules& rules, std::vector<AnswerPart>& answer, bool is_last) {
  if (rules.chat.thinking == Thinking::kNone) return false;
  const EarlierAnswers rule = is_last ? EarlierAnswers::kLikeTheLast : earlier_answers(rules.chat, rules.settings);
  const bool is_history = rule == EarlierAnswers::kLoseThoughts;
  const ThoughtWords& words = rules.chat.thought;
  bool has_thought = false;
  for (AnswerPart& part : answer) {
    if (part.is_call) continue;
    const bool may_change = &part == &answer.front() || contains(part.text, words.open);  // A gap stays.
    if (may_change && (is_history || !rules.settings.enable_thinking)) part.text = without_thoughts(part.text, words);
    has_thought |= contains(part.text, words.open_mark()) || contains(part.text, words.close_mark());
  }
  return rule == EarlierAnswers::kLikeTheLast && !has_thought;
}

// What of a frame goes around a stretch of its message.
Slots part_of_frame(const Slots& frame, bool has_start, bool has_end) {
  constexpr std::string_view kMessage = "{x}";
  const auto middle = std::ranges::find_if(frame, [&](const Slot& slot) { return contains(slot.text, kMessage); });
  Slots slots(has_start ? frame.begin() : middle, has_end ? frame.end() : middle + 1);
  std::string& text = slots[has_start ? middle - frame.begin() : 0].text;
  if (!has_end) text.erase(text.find(kMessage) + kMessage.size());
  if (!has_start) text.erase(0, text.find(kMessage));
  return slots;
}

// Neighbouring parts that are both learned, or both not, are encoded together. Ids that `answer` has already count to
// the first part.
void append_answer(const EncodingRules& rules, const ChatTurn& turn, int64_t round, bool by_default, Ids& answer,
                   Ids& labels) {
  const Slots& frame = turn.is_call ? rules.chat.call : rules.chat.assistant;
  const std::vector<AnswerPart>& parts = turn.answer;
  for (std::size_t begin = 0, end = 0; begin < parts.size(); begin = end) {
    const bool learned = parts[begin].loss.value_or(by_default);
    std::string text;
    for (; end < parts.size() && parts[end].loss.value_or(by_default) == learned; ++end) text += parts[end].text;
    if (begin == 0 && end == parts.size()) {
      rules.append(frame, text, round, answer);
    } else {
      rules.append(part_of_frame(frame, begin == 0, end == parts.size()), text, round, answer);
    }
    if (learned) labels.insert(labels.end(), answer.begin() + std::ssize(labels), answer.end());
    labels.resize(answer.size(), kNoLabel);
  }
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
  ChatTurns grouped = group_turns(std::move(conversation), chat, settings);
  std::vector<ChatTurn>& turns = grouped.turns;
  const std::optional<std::string> system = system_text(grouped, chat);
  const bool is_inline = chat.system_place == SystemPlace::kFirstPrompt;
  if (system && is_inline) turns.front().opening().insert(0, expand(chat.system.front().text, *system));

  // With mask_history the room is spent from the last turn backwards.
  const int64_t count = std::ssize(turns);
  std::vector<EncodedRow> kept;
  EncodedRow row;
  if (chat.efficient_eos) --room;
  for (int64_t step = 0; step < count && room > 0; ++step) {
    const int64_t round = settings.mask_history ? count - 1 - step : step;
    ChatTurn& turn = turns[round];
    Ids prompt;
    Ids answer;
    Ids labels;  // Of the answer.
    if (round == 0) rules.append(chat.prefix, "", round, prompt);
    if (round == 0 && system && !is_inline) rules.append(chat.system, *system, round, prompt);
    for_each_frame(turn, chat,
                   [&](const Slots& frame, std::string_view text) { rules.append(frame, text, round, prompt); });
    if (!turn.answer.empty() && prepare_thoughts(rules, turn.answer, round + 1 == count)) {
      rules.tokenizer.encode(chat.thought.empty, settings.enable_thinking ? answer : prompt);
    }
    append_answer(rules, turn, round, !settings.mask_history || step == 0, answer, labels);
    row.cut |= cut_to_fit(prompt, answer, room);
    room -= std::ssize(prompt) + std::ssize(answer);

    EncodedRow& piece = kept.emplace_back();
    add(piece, prompt, settings.train_on_prompt);
    const bool follows_marked = settings.traits().compares_answers() || (round > 0 && turns[round - 1].is_marked());
    if (chat.efficient_eos && step > 0 && !prompt.empty() && !follows_marked) piece.labels.front() = rules.eos_id();
    piece.ids.insert(piece.ids.end(), answer.begin(), answer.end());
    piece.labels.insert(piece.labels.end(), labels.begin(), labels.begin() + std::ssize(answer));
  }
  row.cut |= std::ssize(kept) < count;
  if (settings.mask_history) std::ranges::reverse(kept);
  for (const EncodedRow& piece : kept) {
    row.ids.insert(row.ids.end(), piece.ids.begin(), piece.ids.end());
    row.labels.insert(row.labels.end(), piece.labels.begin(), piece.labels.end());
  }
  const ChatTurn& last = settings.mask_history || kept.empty() ? turns.back() : turns[kept.size() - 1];
  if (chat.efficient_eos) add(row, {rules.eos_id()}, !last.is_marked());
  return row;
}

EncodedRow encode_one_prefix(const EncodingRules& rules, Conversation conversation, int64_t room) {
  const ChatTemplate& chat = rules.chat;
  const ChatTurns grouped = group_turns(std::move(conversation), chat, rules.settings);
  const std::vector<ChatTurn>& turns = grouped.turns;
  const std::optional<std::string> system = system_text(grouped, chat);
  std::string history = system ? expand(chat.system.front().text, *system) : "";
  std::string text;  // Of the latest answer.
  for (int64_t round = 0; round < std::ssize(turns); ++round) {
    if (round > 0) history.append(text).append(chat.separator.front().text);
    std::string question;
    for (const PromptPart& part : turns[round].prompt) append_apart(question, join(part.texts, chat.between_results));
    history += turns.size() == 1 ? question : expand(chat.user.front().text, question, round);
    text.clear();
    for (const AnswerPart& part : turns[round].answer) text += part.text;
  }
  const std::vector<AnswerPart>& parts = turns.back().answer;

  Ids prompt;
  Ids mask;
  Ids start;
  Ids answer;
  Ids end;
  rules.tokenizer.encode(history, prompt);
  rules.append({chat.assistant.front()}, "", 0, mask);
  rules.append({chat.assistant.back()}, "", 0, start);
  if (!parts.empty()) {
    rules.tokenizer.encode(text, answer);
    rules.append(chat.suffix, "", 0, end);
  }
  room -= std::ssize(mask) + std::ssize(start) + std::ssize(end);
  EncodedRow row;
  row.cut = room <= 0 || cut_to_fit(prompt, answer, room);
  if (room <= 0) return row;
  const bool learned =
      !parts.empty() && std::ranges::none_of(parts, [](const AnswerPart& part) { return part.loss == false; });
  add(row, prompt, false);
  add(row, mask, false);
  for (const Ids* ids : {&start, &answer, &end}) add(row, *ids, learned);
  return row;
}

}  // namespace shardfit
