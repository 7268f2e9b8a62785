// Writes a tokenizer's files into the folder of a tuned model.
#pragma once

#include "tokenizer/pipeline.h"

namespace shardfit {

// Copies the vocabulary's files and added_tokens.json from `source`, and enters `new_tokens`, which `pipeline` has.
void save_vocabulary(const Path& source, const Pipeline& pipeline, const std::vector<NewToken>& new_tokens,
                     const Path& into);

}  // namespace shardfit
