// The table of chat templates, and what each asks of a tokenizer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.h"
#include "data/tools.h"

namespace shardfit {

// The text around one message.
struct Frame {
  std::string before;
  std::string after;

  std::string around(std::string_view text) const { return std::string(before).append(text).append(after); }
};

// A row is BOS, the system frame, and for each turn a user or observation frame, the answer's header, the answer and
// its end. Only the last two are learned.
struct ChatTemplate {
  std::string name;
  bool starts_with_bos = false;
  Frame system;
  Frame user;
  Frame observation;
  std::string answer_header;
  std::string answer_end;
  ToolStyle tool_style = ToolStyle::kAction;
  std::string default_system;

  std::vector<std::string> markers;     // The special tokens in the frames. The first one ends an answer.
  std::vector<std::string> also_stops;  // Further tokens that stop generation, where the tokenizer has them.
  bool replaces_eos = true;             // With the first marker.
};

// The job's template, with the job's default system text. Throws UserError.
ChatTemplate find_template(const DataSettings& settings);

// Throws UserError if the model has no token for the end of an answer; warns of other signs of a wrong template.
ChatFormat make_chat_format(const ChatTemplate& chat, const Tokenizer& tokenizer, int64_t vocabulary,
                            std::vector<std::string>& warnings);

}  // namespace shardfit
