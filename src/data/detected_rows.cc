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
constexpr std::array kOthers = {"history"sv, "tools"sv, "anchor"sv, "label"sv};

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

void read_query_and_response(const Json& row, Conversation& conversation) {
  const bool alpaca = is_alpaca(row);
  const std::string_view query = alpaca ? "instruction" : choose_alias(row, kQuery);
  const std::string_view response =
      alpaca && find_field(row, "output") != nullptr ? "output" : choose_alias(row, kResponse);
  if (query.empty() && response.empty()) {
    throw BadRow(fmt::format("no field has a known name (the row has {})", list_fields(row)));
  }
  read_history(row, "history", conversation);
  Turn& turn = conversation.turns.emplace_back();
  turn.prompt = joined_prompt(row, query, alpaca ? "input" : "");
  const Json& answer = field(row, response);
  conversation.ends_with_user = answer.is_null();
  if (answer.is_null()) return;
  const bool several = answer.is_array() && !answer.empty() && !answer.front().is_object();
  turn.answer = as_text(several ? answer.front() : answer, response);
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

// One text or several, each a string or a list of messages. Strings share the anchor's system text.
std::vector<Conversation> read_texts(const Json& value, std::string_view name, const Conversation& anchor) {
  if (is_blank(value)) return {};
  Json parsed;
  const Json* list = &value;
  if (value.is_string() && value.get_ref<const std::string&>().starts_with('[')) {
    try {
      list = &as_list(value, name, parsed);
    } catch (const BadRow&) {
      list = &value;  // A text that happens to open with a bracket.
    }
  }
  std::vector<Conversation> texts;
  const auto add = [&](const Json& text) {
    if (!text.is_array()) return texts.push_back(lone_prompt(text.is_null() ? "" : as_text(text, name), anchor));
    if (text.empty()) return texts.push_back(lone_prompt(""));
    add_messages(read_messages(text), DataRules::kSwift, texts.emplace_back());
  };
  if (list->is_array() && (list->empty() || !list->front().is_object())) {
    for (const Json& text : *list) add(text);
  } else {
    add(*list);
  }
  return texts;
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
  Conversation conversation = with_system_of(row, rules);
  if (const Json& messages = first_field(row, kMessages); !messages.is_null() && messages != "") {
    Json parsed;
    add_messages(read_messages(as_list(messages, "messages", parsed)), rules, conversation);
  } else {
    read_query_and_response(row, conversation);
  }
  conversation.tools = read_tools(row, rules);
  return conversation;
}

Conversation detect_lone_text(const Json& row) {
  if (!first_field(row, kMessages).is_null()) return detect_conversation(row, DataRules::kSwift);
  const Conversation system = with_system_of(row, DataRules::kSwift);
  for (const std::string_view name : {"text", "query", "anchor"}) {
    if (!field(row, name).is_null()) return lone_prompt(required_text(row, name), system);
  }
  const Turn turn = detect_conversation(row, DataRules::kSwift).turns.back();
  return lone_prompt(turn.prompt.empty() ? turn.answer : turn.prompt, system);
}

EmbeddingTexts detect_embedding_texts(const Json& row) {
  Conversation anchor = field(row, "anchor").is_null()
                            ? detect_conversation(row, DataRules::kSwift)
                            : lone_prompt(required_text(row, "anchor"), with_system_of(row, DataRules::kSwift));
  std::vector<Conversation> positives = read_texts(first_field(row, kPositives), "positive_messages", anchor);
  if (positives.empty() && !anchor.ends_with_user) {  // The older form, in which the response is the positive.
    positives.push_back(lone_prompt(std::exchange(anchor.turns.back().answer, ""), anchor));
    anchor.ends_with_user = true;
  }
  if (positives.empty()) throw UnusableRow("there is no positive");
  std::vector<Conversation> negatives = read_texts(first_field(row, kNegatives), "negative_messages", anchor);

  EmbeddingTexts example{.label = read_label(row), .more_positives = positives.size() > 1};
  example.texts.push_back(std::move(anchor));
  example.texts.push_back(std::move(positives.front()));
  std::ranges::move(negatives, std::back_inserter(example.texts));
  return example;
}

}  // namespace shardfit
