// What the files beside the vocabulary say. Each of them may be absent.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "tokenizer/added_tokens.h"

namespace shardfit {

// The Python classes that bring rules of their own. kChatGlm is all four generations, which their files tell apart.
enum class TokenizerClass { kUnnamed, kOther, kLlama, kGemma, kGpt2, kQwen2, kQwen35, kChatGlm };

// In the order in which transformers adds their tokens.
inline constexpr std::array kRoleKeys = {"bos_token", "eos_token", "unk_token", "sep_token",
                                         "pad_token", "cls_token", "mask_token"};

constexpr const char* kDefaultTemplate = "default";

struct TokenizerSettings {
  TokenizerClass kind = TokenizerClass::kUnnamed;
  std::map<std::string, std::string> chat_templates;  // By name. kDefaultTemplate serves where none is asked for.

  std::map<std::string, AddedToken> roles;  // By key. Empty content: the files say that there is no such token.
  std::vector<std::pair<std::string, AddedToken>> own_roles;  // Those that a model adds, such as "image_token".
  std::vector<AddedToken> other_special_tokens;
  std::vector<AddedToken> listed_tokens;  // With their stated ids, ascending.
  bool listed_in_config = false;          // Otherwise in added_tokens.json, which has no flags.

  std::optional<bool> add_bos_token;
  std::optional<bool> add_eos_token;
  std::optional<bool> add_prefix_space;
  bool legacy = false;                  // Llama's class puts a space after each added token too.
  std::optional<int32_t> image_tokens;  // ChatGLM-6B's ids start after these.
  std::string lossy_option;             // do_lower_case or remove_space, if one is on. Only ChatGLM-6B heeds them.
};

// The names of all files that read_tokenizer_settings() reads from there, but for config.json.
std::vector<std::string> settings_files(const Path& model_folder);

TokenizerSettings read_tokenizer_settings(const Path& model_folder);  // Throws UserError.

}  // namespace shardfit
