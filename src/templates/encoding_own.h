// Rows made by the model's own template: the ids of its whole text, as apply_chat_template gives them. For encoding.cc.
#pragma once

#include <vector>

#include "templates/encoding.h"
#include "templates/own_template.h"

namespace shardfit {

struct ImageWords;

// A view.
struct OwnRules {
  const OwnTemplate& own;
  const Tokenizer& tokenizer;
  const DataSettings& settings;
  int64_t cutoff;
  const ImageWords* images = nullptr;  // If the row has any. Their gaps are added once the template has run.
};

// At least one row. Those that are still longer than the cutoff are to lose their ends, be split, or be left out: where
// the job's rule would take a part of a prompt, that is done here, inside the messages, so that the template's own
// text stays whole. Throws BadRow.
std::vector<EncodedRow> encode_own(const OwnRules& rules, Conversation conversation);

}  // namespace shardfit
