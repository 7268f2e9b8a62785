// Text to ids and back, from the files in a model's folder: tokenizer.json as the `tokenizers` library reads it, or
// else a SentencePiece model, tiktoken ranks, or vocab.json with merges.txt, as the model's own Python class reads
// them.
//
// Character classes and NFC follow the Unicode versions of the installed Oniguruma and utf8proc. Text may split
// differently from that library around letters and digits newer than those, and around marks newer than its own NFC
// tables (Unicode 9).
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

// The roles that tokenizer_config.json and special_tokens_map.json give, as text, or else the tokenizer's class. Empty
// where there is none: the first Qwen has none at all.
struct SpecialTokens {
  std::string bos;
  std::string eos;
  std::string pad;
};

// What transformers puts around one text when add_special_tokens is on.
struct Framing {
  std::vector<int32_t> leading;   // Llama: BOS. ChatGLM2 and later: [gMASK], sop.
  std::vector<int32_t> trailing;  // ChatGLM-6B: [gMASK], <sop>.
  bool add_bos_token = false;     // Whether `leading` is the BOS, or tokenizer_config.json asks for one.
};

// A token that the job asked for.
struct NewToken {
  int32_t id = 0;
  std::string text;
  bool special = false;  // Sought in the raw text; the others are sought in the normalized text.
};

// Immutable once loaded: any number of threads may use it at once.
class Tokenizer {
 public:
  static bool exists_in(const Path& model_folder);  // Whether it has a tokenizer in any supported form.

  // Throws UserError for missing or broken files, and names any part of the pipeline that is not supported.
  // The tokens are added as by transformers' add_tokens(), the plain ones first: one that the tokenizer has keeps its
  // id, and the others take the next ids.
  explicit Tokenizer(const Path& model_folder, const std::vector<std::string>& added_tokens = {},
                     const std::vector<std::string>& added_special_tokens = {});
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Appends the ids of `text`, which is UTF-8. Adds no BOS or EOS; an added token inside the text becomes its id.
  // Throws UserError for invalid UTF-8 or an absurdly long text; the caller adds the file and line to the message.
  void encode(std::string_view text, std::vector<int32_t>& ids) const;

  // Special tokens included. Ids that have no token are left out, and broken characters become U+FFFD.
  std::string decode(std::span<const int32_t> ids) const;

  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string> token_of(int32_t id) const;  // As the vocabulary spells it: the reverse of id_of().
  int32_t size() const;                                   // The largest id, plus one.
  bool is_special(int32_t id) const;                      // Whether skip_special_tokens leaves it out of a text.
  const SpecialTokens& special_tokens() const;
  const Framing& framing() const;
  const std::map<std::string, std::string>& named_tokens() const;  // transformers' special_tokens_map: "bos_token", ...

  // The model's own Jinja texts by name, such as "default" and "tool_use"; and the default one, or empty.
  const std::map<std::string, std::string>& chat_templates() const;
  const std::string& chat_template() const;

  // Those of the constructor's tokens that were not added tokens already, in order.
  const std::vector<NewToken>& new_tokens() const;

  // A digest, in hexadecimal, of the content of every file that was read and of the new tokens. Reads the files again.
  std::string fingerprint() const;

  // Copies the vocabulary's files into `folder`, with the new tokens in tokenizer.json and added_tokens.json.
  // tokenizer_config.json and special_tokens_map.json are the caller's: where the first has an "added_tokens_decoder",
  // transformers reads no added_tokens.json, so new_tokens() must go there as well. Throws RunError.
  void save(const Path& folder) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace shardfit
