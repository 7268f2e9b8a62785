#include "rows/detected_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/text.h"
#include "rows/json_value.h"
#include "rows/messages.h"
#include "rows/row_fields.h"
#include "rows/tool_calls.h"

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
constexpr std::array kContext = {"input"sv, "context"sv};  // These follow a query.
constexpr std::array kUnread = {"history"sv, "reasoning_content"sv, "reasoning"sv, "thinking"sv};
constexpr std::array kOthers = {"history"sv, "tools"sv, "anchor"sv, "label"sv, "input_ids"sv};

constexpr DataRules kEmbeddingRules{.name = "embedding", .empty_system_counts = true};

// What is made of a row without messages.
enum class Wanted { kChat, kPromptAndAnswer, kPrompt };

using FieldsRead = std::vector<std::string_view>;

// The one of `aliases` that the row has, or "".
std::string_view choose_alias(const Json& row, Names aliases) {
  std::string_view chosen;
  for (const std::string_view alias : aliases) {
    if (field(row, alias).is_null()) continue;
    if (alias == aliases.front()) return alias;
    if (!chosen.empty() && alias == "input") continue;
    if (!chosen.empty() && chosen != "input") {
      throw BadRow(fmt::format("{} and {} could each be the {}", in_quotes(chosen), in_quotes(alias), aliases.front()));
    }
    chosen = alias;
  }
  return chosen;
}

bool is_alpaca(const Json& row) {
  const auto present = [&](std::string_view name) { return find_field(row, name) != nullptr; };
  return !field(row, "instruction").is_null() && (present("input") || std::ranges::count_if(kQuery, present) == 1);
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

bool is_list_of_messages(const Json& value) {
  return value.is_array() && !value.empty() && !member(value.front(), "role").is_null();
}

// Only its name tells a list of right answers from one answer in parts. Several positives are left to the caller.
const Json& one_response(const Json& row, std::string_view name, Wanted wanted) {
  const Json& given = field(row, name);
  if (!is_several(given)) return given;
  if (wanted == Wanted::kChat && given.size() > 1 && name != "answers" && name != "targets") {
    throw BadRow(fmt::format(R"({} is a list, not a text; under the name "answers" its first item would be used)",
                             in_quotes(name)));
  }
  return given.front();
}

// Appends the text, or the paragraphs, that a query is about.
void add_context(const Json& row, std::string& prompt, FieldsRead& read) {
  for (const std::string_view name : kContext) {
    const Json& given = field(row, name);
    const bool is_list = is_several(given) && std::all_of(given.begin(), given.end(), std::mem_fn(&Json::is_string));
    if (std::ranges::count(read, name) > 0 || (given.is_structured() && !is_list)) continue;
    const std::string text = is_list ? join(given.get<std::vector<std::string>>(), "\n") : optional_text(row, name);
    constexpr std::size_t kNoAccident = 32;  // A shorter text may be in the prompt by chance.
    const std::string_view core = trim(text);
    const bool is_repeat =
        core.empty() || core == trim(prompt) || (core.size() >= kNoAccident && contains(prompt, core));
    if (!is_repeat) prompt.append(prompt.empty() ? "" : "\n").append(text);
    read.push_back(name);
  }
}

// Without an answer, a lone "text" is the query. Either may be a list of messages, as in TRL.
void read_query_and_response(const Json& row, Wanted wanted, const Json& tools, Conversation& conversation,
                             FieldsRead& read) {
  const bool with_answer = wanted != Wanted::kPrompt;
  const bool alpaca = is_alpaca(row);
  std::string_view query = alpaca ? "instruction" : choose_alias(row, kQuery);
  if (query.empty() && !with_answer && !field(row, "text").is_null()) query = "text";
  const std::string_view response = with_answer ? response_name(row) : "";
  if (query.empty() && response.empty()) {
    throw BadRow(fmt::format("{} (the row has {})", with_answer ? "no field has a known name" : "there is no anchor",
                             list_fields(row)));
  }
  read.insert(read.end(), {query, response, "history", "reasoning_content"});
  if (alpaca) read.insert(read.end(), {"input", "text"});  // Alpaca's "text" is the other three in a template.

  std::vector<Message> messages;
  read_history(row, "history", messages);
  if (is_list_of_messages(field(row, query))) {
    for (Message& message : read_messages(field(row, query), tools)) {
      if (message.is_answer()) message.loss = false;
      messages.push_back(std::move(message));
    }
  } else {
    std::string prompt = joined_prompt(row, query, alpaca ? "input" : "");
    if (wanted == Wanted::kChat && !query.empty()) add_context(row, prompt, read);
    if (!query.empty() || !messages.empty()) messages.push_back(user_message(std::move(prompt)));
  }
  if (const Json& answer = field(row, response); is_list_of_messages(answer)) {
    std::ranges::move(read_messages(answer, tools), std::back_inserter(messages));
  } else if (!answer.is_null()) {
    messages.push_back(answer_of(row, as_text(one_response(row, response, wanted), response)));
  }
  add_messages(std::move(messages), conversation.messages);
}

bool repeats_part_of(std::span<const Conversation> texts, const Json& value) {
  if (!value.is_string()) return false;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  const auto has_it = [&](const Message& message) {
    return trim(message.text) == text || trim(message.reasoning) == text;
  };
  return text.empty() || std::ranges::any_of(texts, [&](const Conversation& each) {
           return std::ranges::any_of(each.messages, has_it);
         });
}

// Names each field of `groups` whose value is lost: it was not read, and `texts` do not have it from another field.
void remark_on_unread(const Json& row, std::initializer_list<Names> groups, FieldsRead read,
                      std::span<const Conversation> texts, std::vector<std::string>& remarks) {
  for (const Names group : groups) {
    for (const std::string_view name : group) {
      const Json& value = field(row, name);
      if (is_blank(value) || std::ranges::count(read, name) > 0 || repeats_part_of(texts, value)) continue;
      read.push_back(name);
      remarks.push_back(
          fmt::format("{} is not read; to train on it, move its text to a field that is", in_quotes(name)));
    }
  }
}

Conversation lone_prompt(std::string text, const Conversation& with_system = {}) {
  const std::vector<Message>& given = with_system.messages;
  Conversation conversation{.messages = {given.begin(), std::ranges::find_if_not(given, &Message::is_system)}};
  conversation.messages.push_back(user_message(std::move(text)));
  return conversation;
}

// Under ms-swift's rules an empty system text switches the default off.
Conversation with_system_of(const Json& row, const DataRules& rules) {
  refuse_media(row);
  const Json& system = first_field(row, kSystem);
  if (system.is_null() || (is_blank(system) && !rules.empty_system_counts)) return {};
  return {.messages = {system_message(as_text(system, "system"))}};
}

Conversation read_row(const Json& row, const DataRules& rules, Wanted wanted, FieldsRead& read) {
  Conversation conversation = with_system_of(row, rules);
  const bool has_functions = is_blank(field(row, "tools")) && has_messages(row) && field(row, "functions").is_array();
  const Json tools = read_tools(field(row, has_functions ? "functions" : "tools"));  // OpenAI's older name.
  if (has_messages(row)) {
    Json parsed;
    const Json& list = required_list(row, read.emplace_back(first_name(row, kMessages)), parsed);
    add_messages(read_messages(list, tools), conversation.messages);
  } else {
    read_query_and_response(row, wanted, tools, conversation, read);
  }
  if (!tools.empty()) conversation.tools = python_json(tools);
  conversation.template_arguments = template_arguments_of(row);
  return conversation;
}

// Also as NumPy prints one, without commas.
bool looks_like_list_of_texts(const Json& value) {
  if (!value.is_string()) return false;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  return (text.starts_with("['") || text.starts_with("[\"")) && (text.ends_with("']") || text.ends_with("\"]"));
}

// One text or several, each a string or a list of messages. Strings share the anchor's system text.
std::vector<Conversation> read_texts(const Json& row, std::string_view name, const Conversation& anchor) {
  const Json& value = field(row, name);
  if (is_blank(value)) return {};
  Json parsed;
  const Json* list = &value;
  if (value.is_string() && value.get_ref<const std::string&>().starts_with('[')) {
    try {
      list = &required_list(row, name, parsed);
    } catch (const BadRow&) {
      if (looks_like_list_of_texts(value)) {  // Otherwise a text that happens to open with a bracket.
        throw BadRow(fmt::format("{} looks like a list, but is not JSON", in_quotes(name)));
      }
    }
  }
  std::vector<Conversation> texts;
  const auto add = [&](const Json& text) {
    if (!text.is_array()) return texts.push_back(lone_prompt(text.is_null() ? "" : as_text(text, name), anchor));
    if (text.empty()) return texts.push_back(lone_prompt(""));
    add_messages(read_messages(text, Json::array()), texts.emplace_back().messages);
  };
  if (list->is_array() && (list->empty() || !list->front().is_object())) {
    for (const Json& text : *list) add(text);
  } else {
    add(*list);
  }
  return texts;
}

// The older form, in which the response is the positive.
std::vector<Conversation> take_answer(const Json& row, Conversation& anchor) {
  std::string answer = std::move(anchor.messages.back().text);
  anchor.messages.pop_back();
  if (std::ranges::all_of(anchor.messages, &Message::is_system)) anchor.messages.push_back(user_message(""));
  const std::string_view name = has_messages(row) ? "" : response_name(row);
  const Json& response = field(row, name);
  if (is_several(response) || looks_like_list_of_texts(response)) return read_texts(row, name, anchor);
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
  return static_cast<float>(number_of(label).value_or(NAN));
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

Conversation detect_conversation(const Json& row, const DataRules& rules) {
  FieldsRead read = {first_name(row, kSystem)};
  Conversation conversation = read_row(row, rules, Wanted::kChat, read);
  remark_on_unread(row, {kMessages, kSystem, kQuery, kResponse, kContext, kUnread}, read, {&conversation, 1},
                   conversation.remarks);
  if (conversation.ends_with_user() && !field(row, "chosen").is_null()) {
    throw BadRow(
        R"(its answers are a preference pair, "chosen" and "rejected", which `stage: dpo` and `shardfit rlhf` train on)");
  }
  if (has_messages(row) || response_name(row) == "completion") apply_rating(row, conversation.messages);
  return conversation;
}

bool lacks_prompt(const Json& row) {
  return !has_messages(row) && first_field(row, kQuery).is_null() && response_name(row) != "text";
}

Conversation detect_lone_text(const Json& row) {
  if (has_messages(row)) return detect_conversation(row, kEmbeddingRules);
  const Conversation system = with_system_of(row, kEmbeddingRules);
  for (const std::string_view name : {"text", "query", "anchor"}) {
    if (!field(row, name).is_null()) return lone_prompt(required_text(row, name), system);
  }
  const std::vector<Message> messages = detect_conversation(row, kEmbeddingRules).messages;
  const Message& prompt = messages[messages.size() - (messages.size() > 1 && messages.back().is_answer() ? 2 : 1)];
  return lone_prompt(prompt.role == kUserRole && !prompt.text.empty() ? prompt.text : messages.back().text, system);
}

EmbeddingTexts detect_embedding_texts(const Json& row) {
  const std::string_view positive = first_name(row, kPositives);
  const std::string_view negative = first_name(row, kNegatives);
  FieldsRead read = {first_name(row, kSystem), positive, negative};
  Conversation anchor =
      field(row, "anchor").is_null()
          ? read_row(row, kEmbeddingRules, positive.empty() ? Wanted::kPromptAndAnswer : Wanted::kPrompt, read)
          : lone_prompt(required_text(row, "anchor"), with_system_of(row, kEmbeddingRules));
  EmbeddingTexts example{.label = read_label(row), .remarks = std::move(anchor.remarks)};
  std::vector<Conversation> positives = read_texts(row, positive, anchor);
  if (positives.empty() && !anchor.ends_with_user()) positives = take_answer(row, anchor);
  if (positives.empty()) throw UnusableRow("there is no positive");
  if (positives.size() > 1) example.remarks.emplace_back("only the first of several positives is used");

  example.texts.push_back(std::move(anchor));
  example.texts.push_back(std::move(positives.front()));
  const auto add_negatives = [&](std::string_view name) {
    std::ranges::move(read_texts(row, name, example.texts.front()), std::back_inserter(example.texts));
  };
  add_negatives(negative);
  for (const auto& [number, name] : numbered_negatives(row)) add_negatives(name);
  remark_on_unread(row, {kMessages, kSystem, kQuery, kResponse, kContext, kPositives, kNegatives}, read, example.texts,
                   example.remarks);
  return example;
}

}  // namespace shardfit
