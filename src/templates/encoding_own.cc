#include "templates/encoding_own.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/text.h"
#include "templates/image_tokens.h"
#include "templates/token_weights.h"

namespace shardfit {
namespace {

constexpr int64_t kMostCharactersPerToken = 32;  // On average over a row. No tokenizer comes near.
constexpr int kMostShortenings = 8;

std::vector<int32_t> ids_of_text(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> ids;
  tokenizer.encode(text, ids);
  return ids;
}

// Finds where the pieces of a text end among the ids of the whole. The tokenizer gives no offsets.
class PieceBorders {
 public:
  PieceBorders(const OwnRules& rules, std::string_view text, std::span<const int32_t> ids)
      : rules_(rules), text_(text), ids_(ids) {}

  // Passes the next piece. Returns the tokens that have any of it: the first, and the one after the last.
  std::pair<int64_t, int64_t> pass(std::string_view piece) {
    const int64_t begin = border_;
    bytes_ += piece.size();
    if (!pass_to_stop(piece) && !pass_alone(piece)) pass_from_start();
    return {begin, border_ + (straddles_ ? 1 : 0)};
  }

 private:
  // Most answers end with the only stop token in them, which spares encoding them again.
  bool pass_to_stop(std::string_view piece) {
    for (const std::string& stop : rules_.own.stops()) {
      if (straddles_ || !piece.ends_with(stop) || piece.find(stop) + stop.size() < piece.size()) continue;
      const std::vector<int32_t> token = ids_of_text(rules_.tokenizer, stop);
      const auto found = std::ranges::find(ids_.subspan(border_), token.front());
      if (token.size() > 1 || found == ids_.end()) return false;
      border_ = found - ids_.begin() + 1;
      return true;
    }
    return false;
  }

  // A piece mostly has the same ids on its own.
  bool pass_alone(std::string_view piece) {
    if (straddles_) return false;
    const std::vector<int32_t> alone = ids_of_text(rules_.tokenizer, piece);
    if (std::ranges::mismatch(alone, ids_.subspan(border_)).in1 != alone.end()) return false;
    border_ += std::ssize(alone);
    return true;
  }

  void pass_from_start() {
    const std::vector<int32_t> start = ids_of_text(rules_.tokenizer, text_.substr(0, bytes_));
    const int64_t same = std::ranges::mismatch(start, ids_).in1 - start.begin();
    border_ = std::max(border_, same);
    straddles_ = same < std::ssize(start) && border_ < std::ssize(ids_);
  }

  const OwnRules& rules_;
  std::string_view text_;
  std::span<const int32_t> ids_;
  std::size_t bytes_ = 0;   // Of the pieces so far.
  int64_t border_ = 0;      // The first token that does not lie wholly within them.
  bool straddles_ = false;  // Whether a part of it does.
};

// The ids are those of the whole text, and a token is learned if any of it lies in a learned piece.
EncodedRow encode_pieces(const OwnRules& rules, const OwnTemplate::Pieces& pieces) {
  const std::string text = join(pieces, "");
  EncodedRow row{.ids = ids_of_text(rules.tokenizer, text)};
  row.labels.assign(row.ids.size(), kNoLabel);
  PieceBorders borders(rules, text, row.ids);
  for (std::size_t at = 1; at < pieces.size(); at += 2) {
    borders.pass(pieces[at - 1]);
    for (const WeightedText& piece : weigh_text(rules.settings.weight_rules, pieces[at], pieces[at - 1])) {
      const auto [begin, end] = borders.pass(piece.text);
      if (piece.weight == 0) continue;
      std::copy(row.ids.begin() + begin, row.ids.begin() + end, row.labels.begin() + begin);
      if (piece.weight == 1) continue;
      row.weights.resize(row.ids.size(), 1);
      std::fill(row.weights.begin() + begin, row.weights.begin() + end, piece.weight);
    }
  }
  return row;
}

// In use a prompt is encoded without its answer.
EncodedRow encode_question(const Tokenizer& tokenizer, const OwnTemplate::Pieces& pieces) {
  EncodedRow row{.ids = ids_of_text(tokenizer, pieces.at(0))};
  row.labels.assign(row.ids.size(), kNoLabel);
  tokenizer.encode(pieces.at(1), row.labels);
  row.ids.insert(row.ids.end(), row.labels.begin() + std::ssize(row.ids), row.labels.end());
  return row;
}

bool is_learned_answer(const Message& message) { return message.loss.value_or(false); }

// Says for each answer whether it is learned, and for no other message.
void settle_losses(std::vector<Message>& messages, const DataSettings& settings) {
  bool is_history = false;
  bool has_met_answer = false;
  for (Message& message : std::ranges::reverse_view(messages)) {
    if (message.is_answer()) {
      refuse_weight(message);
      message.loss = message.loss.value_or(!is_history || !settings.mask_history);
      has_met_answer = true;
    } else {
      message.loss.reset();
      is_history = has_met_answer;
    }
  }
  if (std::ranges::none_of(messages, is_learned_answer)) throw BadRow("it has no token to learn");
}

void add_gaps(const ImageWords& words, std::string& text) {
  for (std::size_t at = 0; (at = text.find(words.start, at)) != std::string::npos;) {
    text.insert(at, words.gap);
    at = text.find(words.end, at);
    if (at != std::string::npos) text.insert(at + words.end.size(), words.gap);
  }
}

std::vector<EncodedRow> render_rows(const OwnRules& rules, const Conversation& conversation) {
  const DataSettings& settings = rules.settings;
  std::optional<int64_t> longest_prompt;
  if (settings.overlong != Overlong::kKeepEnd && settings.overlong != Overlong::kSplit) {
    longest_prompt = rules.cutoff * kMostCharactersPerToken;
  }
  OwnTemplate::Rendering rendering =
      settings.as_questions ? rules.own.question(conversation) : rules.own.rows(conversation, longest_prompt);
  std::vector<EncodedRow> rows;
  for (OwnTemplate::Pieces& pieces : rendering.rows) {
    for (std::string& piece : pieces) {
      if (rules.images != nullptr) add_gaps(*rules.images, piece);
    }
    EncodedRow& row = rows.emplace_back(settings.as_questions ? encode_question(rules.tokenizer, pieces)
                                                              : encode_pieces(rules, pieces));
    while (std::ssize(row.ids) > rules.cutoff && row.labels.back() == kNoLabel) {
      row.ids.pop_back();  // What follows the last answer teaches nothing, so this is no cut.
      row.labels.pop_back();
      if (!row.weights.empty()) row.weights.pop_back();
    }
  }
  rows.back().cut = rendering.cut;
  rows.front().remarks = std::move(rendering.remarks);
  return rows;
}

// Makes room for one answer by taking from what precedes it: first the oldest turns, then from the longest texts.
class Shortener {
 public:
  Shortener(const OwnRules& rules, const Conversation& conversation, std::size_t answer)
      : rules_(rules),
        asked_(conversation),
        after_(conversation.messages.begin() + answer + 1, conversation.messages.end()) {
    asked_.messages.resize(answer + 1);
  }

  Conversation shortened() && {
    if (!fits(asked_)) drop_oldest_turns();
    if (!fits(asked_)) shorten_texts();
    asked_.messages.insert(asked_.messages.end(), after_.begin(), after_.end());
    return std::move(asked_);
  }

 private:
  struct Sizes {
    int64_t prompt;
    int64_t answer;
  };

  Sizes measure(const Conversation& conversation) const {
    const EncodedRow row = encode_question(rules_.tokenizer, rules_.own.question(conversation).rows.at(0));
    const int64_t prompt = std::ranges::count(row.labels, kNoLabel);
    return {prompt, std::ssize(row.ids) - prompt};
  }

  bool fits(const Conversation& conversation) const {
    const auto [prompt, answer] = measure(conversation);
    return prompt + answer <= rules_.cutoff;
  }

  // As few as will do, or else all but the last. What precedes the first turn stays.
  void drop_oldest_turns() {
    const std::vector<Message>& messages = asked_.messages;
    std::vector<int64_t> starts;
    for (int64_t at = 0; at < std::ssize(messages); ++at) {
      if (messages[at].role == kUserRole && (at == 0 || messages[at - 1].role != kUserRole)) starts.push_back(at);
    }
    if (starts.size() < 2) return;
    const auto from = [&](int64_t start) {
      Conversation rest = asked_;
      rest.messages.erase(rest.messages.begin() + starts.front(), rest.messages.begin() + start);
      return rest;
    };
    asked_ = from(
        *std::partition_point(starts.begin() + 1, starts.end() - 1, [&](int64_t start) { return !fits(from(start)); }));
  }

  // The prompts' texts and the answer each get half of what the template leaves, or what the other does not need.
  void shorten_texts() {
    std::vector<std::vector<int32_t>> texts;
    int64_t total = 0;
    for (const Message& message : asked_.messages) {
      texts.push_back(ids_of_text(rules_.tokenizer, message.is_answer() ? "" : message.text));
      total += std::ssize(texts.back());
    }
    const auto [prompt, answer] = measure(asked_);
    const int64_t room = rules_.cutoff - (prompt - total);
    if (room >= 2 * total) return;
    const int64_t for_answer = std::min(answer, (room + 1) / 2);

    // A text may have other tokens once it is cut, so the result is measured.
    for (int64_t budget = room - for_answer, tries = 0; budget > 0 && tries < kMostShortenings; ++tries) {
      const int64_t cap = largest_cap(texts, budget);
      if (cap == 0) break;
      for (std::size_t at = 0; at < texts.size(); ++at) {
        if (std::ssize(texts[at]) > cap) asked_.messages[at].text = part_of(texts[at], cap);
      }
      const int64_t excess = measure(asked_).prompt + for_answer - rules_.cutoff;
      if (excess <= 0) return;
      budget -= excess;
    }
    throw BadRow(fmt::format("`{}` leaves no room for a prompt beside the template's own text",
                             rules_.settings.rules.cutoff_key));
  }

  // The most tokens that each text may keep, so that together they have at most `budget`.
  static int64_t largest_cap(const std::vector<std::vector<int32_t>>& texts, int64_t budget) {
    int64_t low = 0;
    for (int64_t high = budget; low < high;) {
      const int64_t cap = (low + high + 1) / 2;
      const auto add = [cap](int64_t sum, const std::vector<int32_t>& ids) {
        return sum + std::min(cap, std::ssize(ids));
      };
      if (std::accumulate(texts.begin(), texts.end(), int64_t{0}, add) <= budget) {
        low = cap;
      } else {
        high = cap - 1;
      }
    }
    return low;
  }

  // Without the halves of characters that the cut leaves.
  std::string part_of(std::span<const int32_t> ids, int64_t count) const {
    constexpr std::string_view kBroken = "\uFFFD";
    const bool keeps_end = rules_.settings.overlong == Overlong::kKeepEnd;
    std::string text = rules_.tokenizer.decode(keeps_end ? ids.last(count) : ids.first(count));
    while (text.ends_with(kBroken)) text.resize(text.size() - kBroken.size());
    while (text.starts_with(kBroken)) text.erase(0, kBroken.size());
    return text;
  }

  const OwnRules& rules_;
  Conversation asked_;  // Ends with the answer.
  std::vector<Message> after_;
};

}  // namespace

std::vector<EncodedRow> encode_own(const OwnRules& rules, Conversation conversation) {
  const DataSettings& settings = rules.settings;
  std::vector<Message>& messages = conversation.messages;
  settle_losses(messages, settings);
  std::vector<EncodedRow> rows = render_rows(rules, conversation);
  const bool fit =
      std::ranges::all_of(rows, [&](const EncodedRow& row) { return std::ssize(row.ids) <= rules.cutoff; });
  if (fit || (settings.overlong != Overlong::kCutEachTurn && settings.overlong != Overlong::kKeepEnd)) return rows;

  const bool keeps_last = settings.overlong == Overlong::kKeepEnd || settings.as_questions;
  const auto kept = keeps_last ? std::find_if(messages.rbegin(), messages.rend(), is_learned_answer).base() - 1
                               : std::ranges::find_if(messages, is_learned_answer);
  rows = render_rows(rules, Shortener(rules, conversation, kept - messages.begin()).shortened());
  for (EncodedRow& row : rows) row.cut = true;
  return rows;
}

}  // namespace shardfit
