// What the files beside tokenizer.json say. Each of them may be absent.
#pragma once

#include <string>

#include "tokenizer/tokenizer.h"

namespace shardfit {

struct TokenizerSettings {
  SpecialTokens special_tokens;
  std::string chat_template;
};

// Reads tokenizer_config.json, special_tokens_map.json and chat_template.jinja. Throws UserError.
TokenizerSettings read_tokenizer_settings(const Path& model_folder);

}  // namespace shardfit
