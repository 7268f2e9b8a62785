#include "rows/preference_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "rows/detected_rows.h"
#include "rows/json_value.h"
#include "rows/messages.h"
#include "rows/row_fields.h"
#include "rows/tool_calls.h"

namespace shardfit {
namespace {

constexpr std::array<std::string_view, 3> kChosenNames = {"chosen", "chosen_response", "chosen_messages"};
constexpr std::array<std::string_view, 3> kRejectedNames = {"rejected_messages", "rejected_response", "rejected"};
constexpr std::array<std::string_view, 2> kRatingNames = {"label", "kto_tag"};

// The entry's column, or else the first of the usual names that the row has.
std::string_view name_in(const Json& row, const std::string& column, Names usual) {
  return column.empty() ? first_name(row, usual) : column;
}

// A reader of plain conversations would take these fields for a mistake, or for a mark of what not to learn.
Json without_verdicts(const Json& row) {
  JsonMembers kept;
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    if (!same_name(key, "chosen") && !same_name(key, "label")) kept.emplace_back(key, value);
  }
  return object_of(std::move(kept));
}

void set_field(Json& row, const std::string& name, Json value) {
  const Json* found = find_field(row, name);
  for (Json& each : row) {
    if (&each != found) continue;
    each = std::move(value);
    return;
  }
  row[name] = std::move(value);
}

// A table's cell holds messages as text.
Json answer_in(const Json& row, std::string_view name) {
  const Json& value = field(row, name);
  if (value.is_null()) throw BadRow(fmt::format("{} is missing or null", in_quotes(name)));
  if (!value.is_string()) return value;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  try {
    const Json parsed = text.starts_with("[{") || text.starts_with('{') ? parse_loose_json(text) : Json();
    const Json& first = parsed.is_array() && !parsed.empty() ? parsed.front() : parsed;
    return member(first, "role").is_string() || member(first, "from").is_string() ? parsed : value;
  } catch (const JsonFault&) {
    return value;  // An answer that happens to open with a bracket.
  }
}

// What the row has beside its two answers. It may end with an answer of its own.
Conversation read_opening(const Json& row, const DataSource& source, const Json& chosen) {
  Json plain = without_verdicts(row);
  const Columns& columns = source.columns;
  if (source.formatting == Formatting::kDetected) {
    if (lacks_prompt(plain) && !chosen.is_array()) throw BadRow("it has no prompt");
    if (lacks_prompt(plain)) plain["messages"] = chosen;
  } else if (source.formatting == Formatting::kAlpaca) {
    set_field(plain, columns.response, "");
  } else {
    Json parsed;
    Json messages = required_list(row, columns.messages, parsed);
    messages.push_back({{source.tags.role, source.tags.assistant}, {source.tags.content, ""}});
    set_field(plain, columns.messages, std::move(messages));
  }
  return read_conversation(plain, source);
}

// In place of any that it ends with.
Conversation with_answer(Conversation conversation, const Json& answer, const Json& row, const DataSource& source) {
  std::vector<Message>& messages = conversation.messages;
  while (!messages.empty() && messages.back().is_answer()) messages.pop_back();
  const Json list = answer.is_object() ? Json::array({answer}) : answer;
  if (!list.is_array() || list.empty() || is_text_part(list.front())) {
    messages.push_back(assistant_message(as_text(answer, "an answer")));
    return conversation;
  }
  const bool is_tagged = source.formatting == Formatting::kShareGpt || source.formatting == Formatting::kOpenAi;
  std::vector<Message> read =
      read_messages(list, read_tools(field(row, source.columns.tools)), is_tagged ? &source.tags : nullptr);
  if (std::ranges::count(read, kUserRole, &Message::role) > 0) {
    messages.erase(std::ranges::find_if_not(messages, &Message::is_system), messages.end());
  }
  add_messages(std::move(read), messages);
  return conversation;
}

void check_answered(const Conversation& conversation) {
  if (conversation.ends_with_user()) throw BadRow("the last message has no answer");
  if (std::ranges::find_if_not(conversation.messages, &Message::is_system)->is_answer()) {
    throw BadRow("it has no prompt");
  }
}

}  // namespace

PreferencePair read_pair(const Json& row, const DataSource& source) {
  const std::string_view chosen_name = name_in(row, source.verdicts.chosen, kChosenNames);
  const std::string_view rejected_name = name_in(row, source.verdicts.rejected, kRejectedNames);
  const Json& both = field(row, source.columns.response);  // LLaMA-Factory's first form.
  const bool is_listed = rejected_name.empty() && both.is_array() && both.size() == 2 && both.front().is_string();
  if (rejected_name.empty() && !is_listed) {
    throw BadRow(R"(it has no rejected answer, as "rejected", "rejected_response" or "rejected_messages")");
  }

  PreferencePair pair;
  if (is_listed || !chosen_name.empty()) {
    const Json chosen = is_listed ? both.front() : answer_in(row, chosen_name);
    Json rest = row;
    if (is_listed) set_field(rest, source.columns.response, "");
    pair.chosen = with_answer(read_opening(rest, source, chosen), chosen, row, source);
  } else {
    pair.chosen = read_conversation(without_verdicts(row), source);
  }
  check_answered(pair.chosen);
  pair.rejected = with_answer(pair.chosen, is_listed ? both.back() : answer_in(row, rejected_name), row, source);
  check_answered(pair.rejected);

  // An entry of dataset_info.json names all the columns that count.
  if (const Json& margin = field(row, "margin"); source.formatting == Formatting::kDetected && !is_blank(margin)) {
    pair.margin = static_cast<float>(number_of(margin).value_or(NAN));
    if (!std::isfinite(pair.margin)) throw BadRow(R"("margin" is not a number)");
  }
  return pair;
}

RatedAnswer read_rated(const Json& row, const DataSource& source) {
  const std::string_view name = name_in(row, source.verdicts.rating, kRatingNames);
  const std::optional<double> rating = number_of(field(row, name));
  if (rating != 0 && rating != 1) {
    throw BadRow(fmt::format("{} is missing, or not true or false", in_quotes(name.empty() ? "label" : name)));
  }
  RatedAnswer rated{read_conversation(without_verdicts(row), source), rating == 1};
  check_answered(rated.conversation);
  return rated;
}

}  // namespace shardfit
