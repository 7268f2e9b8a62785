// What the files of sentence-transformers say of an embedding model: modules.json, and those that go with it.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "arch/config_file.h"

namespace shardfit {

// Texts that the model expects before its input.
struct Prompts {
  std::map<std::string, std::string> by_name;
  std::string default_name;  // One of those, or empty.
};

// A vector is the last token's: scaled to length 1 if `normalizes`, and then cut to `width`.
struct SentenceModel {
  bool normalizes = true;
  int64_t width = 0;       // 0: the whole vector.
  int64_t max_tokens = 0;  // 0: no limit of its own.

  // Empty if texts are tokenised bare. Otherwise the whole message that refuses a job which names no template.
  std::string needs_template;
};

// Empty if the folder has no modules.json. Throws UserError for a broken file, and names any module, pooling or key
// that would give other vectors than the above.
std::optional<SentenceModel> read_sentence_model(const Path& folder);

// From the keys "prompts" and "default_prompt_name". Throws UserError.
Prompts read_prompts(const ConfigFile& config);

}  // namespace shardfit
