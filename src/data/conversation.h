// One row of any formatting as turns of text.
#pragma once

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

struct Turn {
  std::string prompt;
  std::string answer;
  bool prompt_is_observation = false;  // The result of a function call.
  bool answer_is_call = false;         // JSON with a name and arguments.
};

struct Conversation {
  std::string system;       // Empty: the default applies.
  std::string tools;        // A JSON list, or empty.
  std::vector<Turn> turns;  // At least one.
};

// Throws BadRow.
Conversation read_conversation(const Json& row, const DataSource& source);

}  // namespace shardfit
