#include "rows/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "rows/detected_rows.h"
#include "rows/json_value.h"
#include "rows/messages.h"
#include "rows/row_fields.h"
#include "rows/tool_calls.h"

namespace shardfit {
namespace {

void read_alpaca(const Json& row, const Columns& columns, std::vector<Message>& messages) {
  if (field(row, columns.prompt).is_null() && field(row, columns.query).is_null()) throw BadRow("it has no prompt");
  read_history(row, columns.history, messages);
  messages.push_back(user_message(joined_prompt(row, columns.prompt, columns.query)));
  messages.push_back(answer_of(row, required_text(row, columns.response)));
}

void read_sharegpt(const Json& row, const DataSource& source, const Json& tools, std::vector<Message>& messages) {
  Json parsed;
  add_messages(read_messages(required_list(row, source.columns.messages, parsed), tools, &source.tags), messages);
  if (source.formatting == Formatting::kOpenAi) {  // Results that no answer follows teach nothing.
    while (messages.size() > 1 && messages.back().role == kToolRole) messages.pop_back();
  }
  const auto first = std::ranges::find_if_not(messages, &Message::is_system);
  if (first != messages.end() && first->is_answer()) throw BadRow("the first answer has no prompt");
  if (!messages.back().is_answer()) throw BadRow("the last message has no answer");
  apply_rating(row, messages);
}

}  // namespace

Conversation read_conversation(const Json& row, const DataSource& source) {
  if (source.formatting == Formatting::kDetected) return detect_conversation(row, source.rules);
  const Columns& columns = source.columns;
  const Json tools = read_tools(field(row, columns.tools));
  Conversation conversation{.tools = tools.empty() ? "" : python_json(tools),
                            .template_arguments = template_arguments_of(row),
                            .thinking_switch = source.formatting == Formatting::kOpenAi,
                            .lists_no_tools = tools.empty() && !is_blank(field(row, columns.tools)) &&
                                              !source.unchecked_columns.contains("tools")};
  std::vector<Message>& messages = conversation.messages;
  if (std::string system = optional_text(row, columns.system); !system.empty()) {
    messages.push_back(system_message(std::move(system)));
  }
  if (source.formatting == Formatting::kAlpaca) {
    read_alpaca(row, columns, messages);
  } else {
    read_sharegpt(row, source, tools, messages);
  }
  // The columns may leave out a picture on purpose, unless the text points to it.
  const auto points_to_media = [](const Message& message) {
    return contains(message.text, "<image>") || contains(message.text, "<video>") || contains(message.text, "<audio>");
  };
  if (std::ranges::any_of(messages, points_to_media)) refuse_media(row);
  return conversation;
}

}  // namespace shardfit
