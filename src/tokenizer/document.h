// The files that hold a vocabulary; tokenizer.json and vocab.json, parsed.
// The two big tables go straight into flat lists, at a tenth of the size of a JSON tree.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "base/files.h"
#include "tokenizer/vocabulary.h"

namespace shardfit {

struct VocabularyTables {
  StringList tokens;  // model.vocab
  std::vector<int32_t> ids;
  StringList merges;  // The left and the right token of each merge in turn.
};

// The whole of such a file. Throws UserError, also for a Git LFS pointer.
std::string read_vocabulary_file(const Path& path);

VocabularyTables read_vocab_json(const Path& path);  // Throws UserError.

// Returns the rest of the file, in which model.vocab and model.merges are empty. Throws UserError.
nlohmann::json read_tokenizer_document(const Path& path, VocabularyTables& tables);

}  // namespace shardfit
