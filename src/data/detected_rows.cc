#include "data/detected_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/text.h"
#include "data/json_value.h"
#include "data/messages.h"
#include "data/row_fields.h"

namespace shardfit {
namespace {

using namespace std::string_view_literals;

// In each list of aliases the first wins over the others.
constexpr std::array kMessages = {"messages"sv, "conversations"sv, "conversation"sv};
constexpr std::array kSystem = {"system"sv, "system_prompt"sv};
constexpr std::array kQuery = {"query"sv, "prompt"sv, "input"sv, "instruction"sv, "question"sv, "problem"sv};
constexpr std::array kResponse = {"response"sv, "answer"sv,   "output"sv, "targets"sv,    "target"sv, "answer_key"sv,
                                  "answers"sv,  "solution"sv, "text"sv,   "completion"sv, "content"sv};
constexpr std::array kPositives = {"positive_messages"sv, "positive"sv, "pos"sv};
constexpr std::array kNegatives = {"negative_messages"sv, "rejected_response"sv, "negatives"sv, "negative"sv, "neg"sv};
constexpr std::array kMedia = {"images"sv, "image"sv, "videos"sv, "video"sv, "audios"sv, "audio"sv};
constexpr std::array kContext = {"context"sv};  // Neither peer reads it.
constexpr std::array kOthers = {"history"sv, "tools"sv, "anchor"sv, "label"sv};

using FieldsRead = std::vector<std::string_view>;

// The one of `aliases` that the row has, or "".
std::string_view choose_alias(const Json& row, Names aliases) {
  std::string_view chosen;
  for (const std::string_view alias : aliases) {
    if (field(row, alias).is_null()) continue;
    if (alias == aliases.front()) return alias;
    if (!chosen.empty()) {
      throw BadRow(fmt::format("{} and {} could each be the {}", in_quotes(chosen), in_quotes(alias), aliases.front()));
    }
    chosen = alias;
  }
  return chosen;
}

bool is_alpaca(const Json& row) {
  const auto present = [&](std::string_view name) { return find_field(row, name) != nullptr; };
  return present("instruction") && (present("input") || std::ranges::count_if(kQuery, present) == 1);
}

std::string list_fields(const Json& row) {
  constexpr std::size_t kShown = 6;
  std::vector<std::string> names;
  for (auto item = row.begin(); item != row.end() && names.size() < kShown; ++item) {
    names.push_back(in_quotes(item.key(), 30));
  }
  return names.empty() ? "none" : join(names);
}

bool has_messages(const Json& row) {
  const Json& messages = first_field(row, kMessages);
  return messages.is_string() ? !is_blank(messages) : !messages.is_null();
}

std::string_view response_name(const Json& row) {
  return is_alpaca(row) && find_field(row, "output") != nullptr ? "output" : choose_alias(row, kResponse);
}

bool is_several(const Json& value) { return value.is_array() && !value.empty() && !value.front().is_object(); }

// Without an answer, a lone "text" is the query.
void read_query_and_response(const Json& row, bool with_answer, Conversation& conversation, FieldsRead& read) {
  const bool alpaca = is_alpaca(row);
  std::string_view query = alpaca ? "instruction" : choose_alias(row, kQuery);
  if (query.empty() && !with_answer && !field(row, "text").is_null()) query = "text";
  const std::string_view response = with_answer ? response_name(row) : "";
  if (query.empty() && response.empty()) {
    throw BadRow(fmt::format("{} (the row has {})", with_answer ? "no field has a known name" : "there is no anchor",
                             list_fields(row)));
  }
  read.insert(read.end(), {query, response});
  if (alpaca) read.insert(read.end(), {"input", "text"});  // Alpaca's "text" is the other three in a template.
  read_history(row, "history", conversation);
  Turn& turn = conversation.turns.emplace_back();
  turn.prompt = joined_prompt(row, query, alpaca ? "input" : "");
  const Json& answer = field(row, response);
  conversation.ends_with_user = answer.is_null();
  if (!answer.is_null()) turn.answer = as_text(is_several(answer) ? answer.front() : answer, response);
}

bool repeats_part_of(std::span<const Conversation> texts, const Json& value) {
  if (!value.is_string()) return false;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  const auto in_turn = [&](const Turn& turn) { return trim(turn.prompt) == text || trim(turn.answer) == text; };
  return text.empty() || std::ranges::any_of(texts, [&](const Conversation& each) {
           return trim(each.system) == text || std::ranges::any_of(each.turns, in_turn);
         });
}

// Names each field of `groups` whose value is lost: it was not read, and `texts` do not have it from another field.
void remark_on_unread(const Json& row, std::initializer_list<Names> groups, const FieldsRead& read,
                      std::span<const Conversation> texts, std::vector<std::string>& remarks) {
  for (const Names group : groups) {
    for (const std::string_view name : group) {
      const Json& value = field(row, name);
      if (is_blank(value) || std::ranges::count(read, name) > 0 || repeats_part_of(texts, value)) continue;
      remarks.push_back(
          fmt::format("{} is not read; to train on it, move its text to a field that is", in_quotes(name)));
    }
  }
}

// A schema that has been through Arrow has a null for each key of every other schema.
void remove_nulls(Json& schema) {
  if (!schema.is_structured()) return;
  for (auto item = schema.begin(); item != schema.end();) {
    const std::string key = schema.is_object() ? item.key() : "";
    const bool literal = key == "default" || key == "const" || key.starts_with("x-");
    if (!literal) remove_nulls(*item);
    item = !literal && schema.is_object() && item->is_null() ? schema.erase(item) : std::next(item);
  }
}

// As a JSON list, whether they come as a list, as one tool, or as the text of either.
std::string read_tools(const Json& row, DataRules rules) {
  const auto parsed = [](const Json& value) {
    try {
      return value.is_string() ? parse_loose_json(value.get_ref<const std::string&>()) : value;
    } catch (const JsonFault&) {
      throw UnusableRow(R"("tools" is not JSON)");
    }
  };
  if (is_blank(field(row, "tools"))) return "";
  Json tools = parsed(field(row, "tools"));
  if (is_blank(tools)) return "";
  if (!tools.is_array()) tools = Json::array({std::move(tools)});
  for (Json& tool : tools) tool = parsed(tool);
  if (rules == DataRules::kSwift) remove_nulls(tools);
  return python_json(tools);
}

Conversation lone_prompt(std::string text, const Conversation& with_system = {}) {
  return {.system = with_system.system,
          .turns = {{.prompt = std::move(text)}},
          .system_given = with_system.system_given,
          .ends_with_user = true};
}

Conversation with_system_of(const Json& row, DataRules rules) {
  for (const std::string_view name : kMedia) {
    if (!is_blank(field(row, name)))
      throw BadRow(fmt::format("it has {}, and only text is trained on", in_quotes(name)));
  }
  const Json& system = first_field(row, kSystem);
  if (system.is_null()) return {};
  return {.system = as_text(system, "system"), .system_given = rules == DataRules::kSwift};
}

Conversation read_row(const Json& row, DataRules rules, bool with_answer, FieldsRead& read) {
  Conversation conversation = with_system_of(row, rules);
  if (has_messages(row)) {
    Json parsed;
    const Json& list = required_list(row, read.emplace_back(first_name(row, kMessages)), parsed);
    add_messages(read_messages(list, rules), rules, conversation);
    remark_on_messages(list, rules, conversation.remarks);
  } else {
    read_query_and_response(row, with_answer, conversation, read);
  }
  conversation.tools = read_tools(row, rules);
  return conversation;
}

// Also as NumPy prints one, without commas.
bool looks_like_list_of_texts(const Json& value) {
  if (!value.is_string()) return false;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  return (text.starts_with("['") || text.starts_with("[\"")) && (text.ends_with("']") || text.ends_with("\"]"));
}

// One text or several, each a string or a list of messages. Strings share the anchor's system text.
std::vector<Conversation> read_texts(const Json& row, std::string_view name, const Conversation& anchor,
                                     std::vector<std::string>& remarks) {
  const Json& value = field(row, name);
  if (is_blank(value)) return {};
  Json parsed;
  const Json* list = &value;
  if (value.is_string() && value.get_ref<const std::string&>().starts_with('[')) {
    try {
      list = &required_list(row, name, parsed);
    } catch (const BadRow&) {
      if (looks_like_list_of_texts(value)) {  // Otherwise a text that happens to open with a bracket.
        remarks.push_back(fmt::format("{} looks like a list, but is used as one text; write it as JSON, with commas",
                                      in_quotes(name)));
      }
    }
  }
  std::vector<Conversation> texts;
  const auto add = [&](const Json& text) {
    if (!text.is_array()) return texts.push_back(lone_prompt(text.is_null() ? "" : as_text(text, name), anchor));
    if (text.empty()) return texts.push_back(lone_prompt(""));
    add_messages(read_messages(text, DataRules::kSwift), DataRules::kSwift, texts.emplace_back());
  };
  if (list->is_array() && (list->empty() || !list->front().is_object())) {
    for (const Json& text : *list) add(text);
  } else {
    add(*list);
  }
  return texts;
}

// The older form, in which the response is the positive.
std::vector<Conversation> take_answer(const Json& row, Conversation& anchor, std::vector<std::string>& remarks) {
  std::string answer = std::exchange(anchor.turns.back().answer, "");
  anchor.ends_with_user = true;
  const std::string_view name = has_messages(row) ? "" : response_name(row);
  const Json& response = field(row, name);
  if (is_several(response) || looks_like_list_of_texts(response)) return read_texts(row, name, anchor, remarks);
  return {lone_prompt(std::move(answer), anchor)};
}

// The fields negative_1, negative_2 and so on, by number. The names are views of the row's keys.
std::multimap<int64_t, std::string_view> numbered_negatives(const Json& row) {
  constexpr std::string_view kStem = "negative_";
  std::multimap<int64_t, std::string_view> names;
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    if (key.size() <= kStem.size() || !same_name(std::string_view(key).substr(0, kStem.size()), kStem)) continue;
    if (const auto number = parse_integer(std::string_view(key).substr(kStem.size()))) names.emplace(*number, key);
  }
  return names;
}

std::optional<float> read_label(const Json& row) {
  const Json& label = field(row, "label");
  if (is_blank(label)) return std::nullopt;
  if (label.is_boolean()) return label.get<bool>() ? 1 : 0;
  const std::string text(label.is_structured() ? "" : trim(as_text(label, "label")));
  float number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? number : NAN;
}

}  // namespace

std::vector<std::string> detected_field_names() {
  std::vector<std::string> names = {"instruction", "text"};  // Messages give the first two as examples.
  for (const Names group :
       std::initializer_list<Names>{kMessages, kSystem, kQuery, kResponse, kPositives, kNegatives, kOthers}) {
    names.insert(names.end(), group.begin(), group.end());
  }
  return names;
}

Conversation detect_conversation(const Json& row, DataRules rules) {
  FieldsRead read = {first_name(row, kSystem)};
  Conversation conversation = read_row(row, rules, /*with_answer=*/true, read);
  remark_on_unread(row, {kMessages, kSystem, kQuery, kResponse, kContext}, read, {&conversation, 1},
                   conversation.remarks);
  return conversation;
}

Conversation detect_lone_text(const Json& row) {
  if (has_messages(row)) return detect_conversation(row, DataRules::kSwift);
  const Conversation system = with_system_of(row, DataRules::kSwift);
  for (const std::string_view name : {"text", "query", "anchor"}) {
    if (!field(row, name).is_null()) return lone_prompt(required_text(row, name), system);
  }
  const Turn turn = detect_conversation(row, DataRules::kSwift).turns.back();
  return lone_prompt(turn.prompt.empty() ? turn.answer : turn.prompt, system);
}

EmbeddingTexts detect_embedding_texts(const Json& row) {
  const std::string_view positive = first_name(row, kPositives);
  const std::string_view negative = first_name(row, kNegatives);
  FieldsRead read = {first_name(row, kSystem), positive, negative};
  Conversation anchor = field(row, "anchor").is_null()
                            ? read_row(row, DataRules::kSwift, /*with_answer=*/positive.empty(), read)
                            : lone_prompt(required_text(row, "anchor"), with_system_of(row, DataRules::kSwift));
  EmbeddingTexts example{.label = read_label(row), .remarks = std::move(anchor.remarks)};
  std::vector<Conversation> positives = read_texts(row, positive, anchor, example.remarks);
  if (positives.empty() && !anchor.ends_with_user) positives = take_answer(row, anchor, example.remarks);
  if (positives.empty()) throw UnusableRow("there is no positive");
  if (positives.size() > 1) example.remarks.emplace_back("only the first of several positives is used");

  example.texts.push_back(std::move(anchor));
  example.texts.push_back(std::move(positives.front()));
  const auto add_negatives = [&](std::string_view name) {
    std::ranges::move(read_texts(row, name, example.texts.front(), example.remarks), std::back_inserter(example.texts));
  };
  add_negatives(negative);
  for (const auto& [number, name] : numbered_negatives(row)) add_negatives(name);
  remark_on_unread(row, {kMessages, kSystem, kQuery, kResponse, kContext, kPositives, kNegatives}, read, example.texts,
                   example.remarks);
  return example;
}

}  // namespace shardfit
