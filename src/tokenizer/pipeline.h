// What a tokenizer.json asks for. Its post-processor, truncation and padding are left out: templates add the special
// tokens, and the job says where a row is cut.
#pragma once

#include <vector>

#include "base/files.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/pre_tokenizer.h"

namespace shardfit {

struct Pipeline {
  std::vector<AddedToken> added_tokens;  // Distinct.
  bool nfc = false;
  std::vector<SplitStep> steps;
  Bpe bpe;
};

// Throws UserError for a broken file, and for any part that is not supported, by name.
Pipeline read_pipeline(const Path& path);

}  // namespace shardfit
