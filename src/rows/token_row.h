// Rows that are tokens already, as TRL, LLaMA-Factory and the Trainer's scripts save them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rows/conversation.h"

namespace shardfit {

// Whether it has "input_ids". They win over its text, unless the data set's entry names a field that it has.
bool holds_tokens(const Json& row, const DataSource& source);

struct TokenSequence {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;  // As many, not shifted; -100 where nothing is learned.
};

// Without padding, and several if the row is a pack. Throws BadRow.
std::vector<TokenSequence> read_token_row(const Json& row);

// Whether the row has kept the text that its tokens were made of, and `decoded`, which they spell, has none of it.
// They are then another tokenizer's. `decoded` is called only if there is such text.
bool contradicts_text(const Json& row, const std::function<std::string()>& decoded);

}  // namespace shardfit
