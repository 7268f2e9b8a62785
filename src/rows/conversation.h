// One row of any formatting as a list of messages, with nothing left out and nothing yet spelled by a template.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/json.h"
#include "rows/dataset_info.h"

namespace shardfit {

// A row that is left out. The message is the cause, worded to follow "because"; rows are counted by it.
class BadRow : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

constexpr const char* kSystemRole = "system";
constexpr const char* kUserRole = "user";
constexpr const char* kAssistantRole = "assistant";
constexpr const char* kToolRole = "tool";  // The result of a call.

constexpr std::string_view kImageMark = "\uFDD0";  // The place of an image. Unicode keeps it from ever being text.

struct ToolCall {
  std::string name;
  std::string arguments = "{}";  // JSON, spaced as Python writes it, with numbers as the row spells them.
  std::string id;
};

struct Message {
  std::string role;  // One of the four above, or any other as the row writes it.
  std::string text;
  std::string name;     // Of the speaker, or of the function whose result this is.
  std::string call_id;  // Of the call whose result this is.
  std::string extra;    // The message's other fields as a JSON object, or empty.

  // The assistant's only.
  std::string reasoning;        // Comes before the text.
  std::vector<ToolCall> calls;  // Come after it.
  bool calls_in_text = false;   // They were cut out of `text`, which thus has what is to go between.
  std::optional<bool> loss;     // Whether it is learned, if the row says so.
  std::optional<float> weight;  // Of its tokens in the loss, in place of the job's rules.

  bool is_system() const { return role == kSystemRole || role == "developer"; }
  bool is_answer() const { return role == kAssistantRole; }
};

inline Message system_message(std::string text) { return {.role = kSystemRole, .text = std::move(text)}; }
inline Message user_message(std::string text) { return {.role = kUserRole, .text = std::move(text)}; }
inline Message assistant_message(std::string text) { return {.role = kAssistantRole, .text = std::move(text)}; }

// For a template that cannot follow it.
inline void refuse_weight(const Message& answer) {
  if (answer.weight.value_or(1) == 1) return;
  throw BadRow(R"(an answer's "loss_scale" is not 0 or 1, which takes a named template of ms-swift)");
}

struct Conversation {
  std::vector<Message> messages;   // In any order of roles. At least one is not the system's.
  std::string tools;               // A JSON list of objects that is not empty, or "".
  std::string template_arguments;  // A JSON object of more variables for a Jinja template, or "".

  // For named templates, as in LLaMA-Factory.
  bool thinking_switch = false;  // The system text gets the words of the `openai` formatting.
  bool lists_no_tools = false;   // The column for tools holds "[]", which opens a system turn even without text.

  std::vector<std::string> remarks;  // On what the row has and this leaves out, worded to follow "in 3 rows".

  std::vector<std::string> images;  // Their sources (image_source.h): one for each kImageMark in the messages' texts.

  bool ends_with_user() const { return !messages.empty() && !messages.back().is_answer(); }
};

// Throws BadRow.
Conversation read_conversation(const Json& row, const DataSource& source);

}  // namespace shardfit
