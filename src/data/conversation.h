// One row of any formatting as turns of text.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/json.h"
#include "data/dataset_info.h"

namespace shardfit {

// A row that is left out. The message is the cause, worded to follow "because"; rows are counted by it.
class BadRow : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// One message of the assistant.
struct AnswerPart {
  std::string text;
  bool is_call = false;
  std::optional<bool> loss;
};

// A lone assistant message is a turn with an empty prompt. Consecutive user messages are joined by the reader.
struct Turn {
  std::string prompt;
  std::string answer;
  bool prompt_is_observation = false;  // The result of a function call.
  bool answer_is_call = false;         // JSON with a name and arguments.

  // Under ms-swift's rules only.
  std::optional<bool> loss;               // Whether `answer` is learned, if its message says so.
  std::vector<AnswerPart> more_answers;   // The assistant's messages and calls that follow `answer` directly.
  std::vector<std::string> more_results;  // The results of functions that follow `prompt` directly.
};

struct Conversation {
  std::string system;       // Empty: the default applies, unless `system_given`.
  std::string tools;        // A JSON list, or empty.
  std::vector<Turn> turns;  // At least one.

  // Under ms-swift's rules only.
  bool system_given = false;    // There is a system message, so that an empty one means no system text.
  bool ends_with_user = false;  // The last turn has no answer.

  std::vector<std::string> remarks;  // On what the row has and this leaves out, worded to follow "in 3 rows".
};

// Throws BadRow.
Conversation read_conversation(const Json& row, const DataSource& source);

}  // namespace shardfit
