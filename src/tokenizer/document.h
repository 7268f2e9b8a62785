// tokenizer.json, parsed. The two big tables go straight into flat lists, at a tenth of the size of a JSON tree.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "base/files.h"
#include "tokenizer/vocabulary.h"

namespace shardfit {

struct TokenTables {
  StringList tokens;  // model.vocab
  std::vector<int32_t> ids;
  StringList merges;  // The left and the right token of each merge in turn.
};

// Returns the rest of the file, in which model.vocab and model.merges are empty. Throws UserError.
nlohmann::json read_tokenizer_document(const Path& path, TokenTables& tables);

}  // namespace shardfit
