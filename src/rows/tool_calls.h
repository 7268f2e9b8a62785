// Tools and calls to them as rows spell them. Each function throws BadRow.
#pragma once

#include <map>
#include <set>
#include <string>

#include "rows/conversation.h"

namespace shardfit {

// A list of objects, perhaps empty, from a list, one tool, or the text of either. Without Arrow's nulls.
Json read_tools(const Json& given);

// Arrow, and so the datasets library, gives the arguments of every call the keys of all others, with null for a value.
// This reader tells those from a null that the call really passes.
class CallReader {
 public:
  CallReader(const Json& tools, const Json& messages);  // As read_tools() gives them, and as the row has them.

  // OpenAI's {"id", "function": {"name", "arguments"}} or the bare function, or a list of either. The arguments may be
  // called "parameters" or "input", and may be JSON text.
  void add_calls(const Json& given, Message& message) const;

  // The text of a message whose role is a call: JSON, perhaps after a thought, or in <tool_call> tags among other text.
  void add_calls_in_text(std::string_view text, Message& message) const;

 private:
  struct Parameters {
    std::set<std::string> all;
    std::set<std::string> required;
  };

  Json without_padding(const std::string& function, const Json& arguments) const;

  std::map<std::string, Parameters> parameters_;  // By function, if it declares any.
  bool padded_ = false;                           // Messages that cannot have calls have the key for them.
};

}  // namespace shardfit
