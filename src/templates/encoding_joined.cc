// ms-swift's rows: a list of texts and tokens, each with its weight, in which like neighbours are encoded together.
#include <algorithm>

#include "base/text.h"
#include "templates/encoding_rules.h"
#include "templates/token_weights.h"
#include "templates/turns.h"

namespace shardfit {
namespace {

using Answer = std::vector<AnswerPart>;  // Never empty.

// The length of an empty thought, or of a lone end of one, with the white space after it, at the start of `text`.
std::size_t empty_thought_length(std::string_view text) {
  constexpr std::string_view kOpen = "<think>";
  constexpr std::string_view kClose = "</think>";
  const auto skip_space = [text](std::size_t at) {
    return std::min(text.find_first_not_of(" \t\n\r\f\v", at), text.size());
  };
  const std::size_t close = text.starts_with(kOpen) ? skip_space(kOpen.size()) : 0;
  return text.substr(close).starts_with(kClose) ? skip_space(close + kClose.size()) : 0;
}

class Joiner {
 public:
  explicit Joiner(const EncodingRules& rules) : rules_(rules) {}

  // `prompt` is what the text answers.
  void add_text(std::string_view text, bool learned, std::string_view prompt = "") {
    if (!learned) return add_weighted({text, 0});
    const std::size_t empty = rules_.learns_empty_thoughts ? 0 : empty_thought_length(text);
    add_weighted({text.substr(0, empty), 0});
    for (const WeightedText& piece : weigh_text(rules_.settings.weight_rules, text.substr(empty), prompt)) {
      add_weighted(piece);
    }
  }

  void add_weighted(const WeightedText& piece) {
    if (piece.text.empty()) return;
    if (piece.weight != weight_) flush();
    weight_ = piece.weight;
    pending_ += piece.text;
  }

  void add(const Slots& slots, bool learned, std::string_view message = "", int64_t round = 0) {
    for (const Slot& slot : slots) {
      if (slot.kind == Slot::Kind::kText) {
        add_text(expand(slot.text, message, round), learned);
      } else {
        flush();
        row_.ids.push_back(slot.id);
        row_.labels.push_back(learned ? slot.id : kNoLabel);
      }
    }
  }

  void drop_newline() {
    if (pending_.ends_with('\n')) pending_.pop_back();
  }

  EncodedRow finish() {
    flush();
    if (!row_.weights.empty()) row_.weights.resize(row_.ids.size(), 1);
    return std::move(row_);
  }

 private:
  void flush() {
    if (pending_.empty()) return;
    const int64_t begin = std::ssize(row_.ids);
    rules_.tokenizer.encode(pending_, row_.ids);
    if (weight_ > 0) row_.labels.insert(row_.labels.end(), row_.ids.begin() + begin, row_.ids.end());
    if (weight_ > 0 && weight_ != 1) {
      row_.weights.resize(begin, 1);
      row_.weights.resize(row_.ids.size(), weight_);
    }
    row_.labels.resize(row_.ids.size(), kNoLabel);
    pending_.clear();
  }

  const EncodingRules& rules_;
  EncodedRow row_;
  std::string pending_;
  float weight_ = 0;
};

// Results that follow an answer in ReAct's words are written in them too, within the same turn. Returns their text,
// and has `answer` announce them; empty for any other answer.
std::optional<std::string> react_results(Answer& answer, const ChatTurn& next) {
  constexpr std::string_view kObservation = "Observation:";
  if (next.prompt.size() > 1 || next.prompt.front().kind != PromptPart::Kind::kResults) return std::nullopt;
  std::string& text = answer.front().text;
  if (answer.size() > 1 || !contains(text, "Action:") || !contains(text, "Action Input:")) return std::nullopt;
  const auto as_line = [](const std::string& line) { return line.ends_with('\n') ? line : line + '\n'; };
  if (!text.ends_with(kObservation)) text = as_line(text).append(kObservation);
  std::string results;
  for (const std::string& result : next.prompt.front().texts) {
    results.append(results.empty() ? "" : kObservation).append(as_line(result));
  }
  return results;
}

void adjust_answer(Answer& answer, const EncodingRules& rules, bool is_last) {
  const ChatTemplate& chat = rules.chat;
  std::string& text = answer.front().text;
  if (chat.trims_answers && answer.size() == 1) {
    text.erase(text.find_last_not_of('\n') + 1);
    text.erase(0, text.find_first_not_of('\n'));
  }
  if (!text.starts_with(chat.channel_mark)) text.insert(0, chat.default_channel);
  if (chat.thinking == Thinking::kNone) return;
  const ThoughtWords& words = chat.thought;
  const EarlierAnswers rule = is_last ? EarlierAnswers::kLikeTheLast : earlier_answers(chat, rules.settings);
  if (rule == EarlierAnswers::kLoseThoughts) {
    text = std::string(words.removed).append(strip_spaces(words.after(text)));
  } else if (rule == EarlierAnswers::kLikeTheLast && chat.thinking == Thinking::kHybrid &&
             !text.starts_with(words.open_mark()) && !text.starts_with(words.empty)) {
    const bool only_calls = answer.front().is_call || (text.empty() && answer.size() > 1);
    text.insert(0, chat.trims_before_calls && only_calls ? trim(words.empty) : std::string_view(words.empty));
  }
}

// Adds what precedes the first prompt, and puts into the prompts what belongs there.
void add_opening(Joiner& joiner, ChatTurns& grouped, const EncodingRules& rules) {
  const ChatTemplate& chat = rules.chat;
  const bool own = grouped.system.has_value();
  std::string system = grouped.system.value_or(chat.default_system);
  if (grouped.tools && rules.settings.use_chat_template) {
    const std::string tools = describe_tools(chat.tool_style, *grouped.tools);
    const ToolPlace place = tool_place(chat.tool_style);
    if (place == ToolPlace::kAfterSystem) system += tools;
    if (place == ToolPlace::kBeforeSystem && !tools.empty()) system = tools_before(chat.tool_style, tools, system);
    if (place == ToolPlace::kInsteadOfSystem) system = tools;
    if (place == ToolPlace::kBeforeFirstPrompt) grouped.turns.front().opening().insert(0, tools);
  }

  const bool learned = rules.settings.train_on_prompt;
  if (!chat.whole_system_start.empty() && system.starts_with(chat.whole_system_start)) {
    joiner.add_text(system, learned);
    return;
  }
  joiner.add(chat.prefix, learned);
  if (chat.system_place == SystemPlace::kNowhere) {
    if ((own || !system.empty()) && rules.settings.use_chat_template) throw BadRow(kNoPlaceForSystem);
  } else if (chat.system_place == SystemPlace::kFirstPrompt || chat.system_place == SystemPlace::kLastPrompt) {
    ChatTurn& turn = chat.system_place == SystemPlace::kFirstPrompt ? grouped.turns.front() : grouped.turns.back();
    if (own || !system.empty()) turn.opening().insert(0, expand(chat.system.front().text, system));
  } else if (!system.empty() || chat.system_place == SystemPlace::kOwnTurnAlways) {
    joiner.add(chat.system, learned, system);
  }
}

// The end of each learned answer is learned too, where the unlearned text after it begins with the suffix.
void learn_separators(EncodedRow& row, const std::vector<int32_t>& suffix) {
  const auto begin = row.labels.begin();
  const auto is_learned = [](int32_t label) { return label != kNoLabel; };
  for (auto gap = std::find_if(begin, row.labels.end(), is_learned); gap != row.labels.end();) {
    gap = std::find(gap, row.labels.end(), kNoLabel);
    const auto gap_end = std::find_if(gap, row.labels.end(), is_learned);
    if (gap_end - gap >= std::ssize(suffix) &&
        std::equal(suffix.begin(), suffix.end(), row.ids.begin() + (gap - begin))) {
      std::ranges::copy(suffix, gap);
    }
    gap = gap_end;
  }
}

}  // namespace

EncodedRow encode_joined(const EncodingRules& rules, Conversation conversation) {
  const ChatTemplate& chat = rules.chat;
  ChatTurns grouped = group_turns(std::move(conversation), chat, rules.settings);
  std::vector<ChatTurn>& turns = grouped.turns;
  const bool learns_all = rules.settings.train_on_prompt;
  if (turns.back().answer.empty() && chat.answers_itself) turns.back().answer.emplace_back();

  Joiner joiner(rules);
  add_opening(joiner, grouped, rules);
  const bool loses_opening =
      !rules.settings.use_chat_template &&
      (grouped.tools || (chat.system_place == SystemPlace::kNowhere && !grouped.system.value_or("").empty()));
  const bool loses_some = loses_opening || (chat.last_turn_only && turns.size() > 1);
  if (chat.last_turn_only) turns.erase(turns.begin(), turns.end() - 1);
  const auto has_results = [](const ChatTurn& turn) {
    return std::ranges::count(turn.prompt, PromptPart::Kind::kResults, &PromptPart::kind) > 0;
  };
  if (has_results(turns.front())) throw BadRow("a function's result follows no answer");

  std::optional<std::string> react;  // The results that open this turn.
  for (int64_t round = 0; round < std::ssize(turns); ++round) {
    ChatTurn& turn = turns[round];
    const bool is_last = round + 1 == std::ssize(turns);
    if (has_results(turn) && chat.tool_style == ToolStyle::kNone) {
      throw BadRow("it has tools, for which the template has no format");
    }
    if (react) {
      joiner.add_text(*react, learns_all);
    } else {
      if (round > 0) joiner.add(chat.separator, learns_all);
      for_each_frame(turn, chat,
                     [&](const Slots& frame, std::string_view text) { joiner.add(frame, learns_all, text, round); });
    }
    if (turn.answer.empty()) {
      if (chat.trims_answer_header) joiner.drop_newline();
      joiner.add_text(chat.open_answer, learns_all);
      break;
    }

    Answer& answer = turn.answer;
    const bool has_header = !react;
    react = is_last ? std::nullopt : react_results(answer, turns[round + 1]);
    adjust_answer(answer, rules, is_last);
    if (has_header && chat.trims_answer_header && contains(answer.front().text, "<|observation|>"))
      joiner.drop_newline();
    const bool learned = learns_all || is_last || !rules.settings.mask_history;
    for (const AnswerPart& part : answer) {
      const bool counts = part.loss.value_or(learned);
      counts&& part.weight ? joiner.add_weighted({part.text, *part.weight})
                           : joiner.add_text(part.text, counts, turn.prompt.back().texts.back());
    }

    const auto ends_answer = [&answer](const std::string& stop) { return answer.back().text.ends_with(stop); };
    if (is_last && chat.closing.empty() && !ends_answer(rules.format.special_tokens.eos) &&
        std::ranges::none_of(chat.stops, ends_answer)) {
      joiner.add(chat.suffix, !turn.is_marked());
    }
  }
  joiner.add(chat.closing, !turns.back().is_marked());

  EncodedRow row = joiner.finish();
  if (loses_some) row.remarks.emplace_back("only the last prompt and answer are used, as there is no chat template");
  std::vector<int32_t> suffix;
  rules.append(chat.suffix, "", 0, suffix);
  learn_separators(row, suffix);
  if (!row.labels.empty()) row.labels.front() = kNoLabel;
  return row;
}

}  // namespace shardfit
