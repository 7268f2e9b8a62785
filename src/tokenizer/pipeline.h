// A tokenizer as a row of stages, whichever files it came from. Added tokens are cut out of the text; what is left is
// normalized and cut into words, and the model gives each word's ids.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/decoder.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/settings.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/word_model.h"

namespace shardfit {

struct Pipeline {
  // Adds a token, or gives new flags to one that was added before; ignores one with no content. Without an id of its
  // own it keeps the one that it has, as an added token or in the vocabulary, or else takes the next.
  void add(AddedToken token);

  std::optional<int32_t> id_of(std::string_view token) const;
  std::string role(const std::string& key) const;  // Empty if no token has it.

  std::map<std::string, AddedToken, std::less<>> added_tokens;  // By content.
  Normalizer normalizer;
  std::vector<SplitStep> steps;
  std::unique_ptr<const WordModel> model;
  Decoder decoder;
  Framing framing;
  std::map<std::string, std::string> roles;  // By the keys in kRoleKeys, and the model's own.

  int32_t next_id = 0;
  // transformers believes the ids of tokenizer_config.json only for a class that has no `tokenizers` form.
  bool keeps_stated_ids = false;
};

// The names of the vocabulary's files in `folder`. The first is the one that counts.
std::vector<std::string> vocabulary_files(const Path& folder);

// Throws UserError for missing or broken files, and for any part that is not supported, by name.
Pipeline read_pipeline(const Path& folder, const TokenizerSettings& settings);

}  // namespace shardfit
