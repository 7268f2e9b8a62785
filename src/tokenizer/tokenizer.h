// Text to ids and back, as the `tokenizers` library does it from the same tokenizer.json.
//
// Character classes and NFC follow the Unicode versions of the installed Oniguruma and utf8proc. Text may split
// differently from that library around letters and digits newer than those, and around marks newer than its own NFC
// tables (Unicode 9).
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace shardfit {

// The roles that tokenizer_config.json and special_tokens_map.json give, as text. Empty where there is none.
struct SpecialTokens {
  std::string bos;
  std::string eos;
  std::string pad;
};

// Immutable once loaded: any number of threads may use it at once.
class Tokenizer {
 public:
  static bool exists_in(const Path& model_folder);  // Whether it has a tokenizer.json.

  // Throws UserError for missing or broken files, and names any part of the pipeline that is not supported.
  explicit Tokenizer(const Path& model_folder);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Appends the ids of `text`, which is UTF-8. Adds no BOS or EOS; an added token inside the text becomes its id.
  // Throws UserError for invalid UTF-8 or an absurdly long text; the caller adds the file and line to the message.
  void encode(std::string_view text, std::vector<int32_t>& ids) const;

  // Special tokens included. Ids that have no token are left out, and broken characters become U+FFFD.
  std::string decode(std::span<const int32_t> ids) const;

  std::optional<int32_t> id_of(std::string_view token) const;
  int32_t size() const;  // The largest id, plus one.
  const SpecialTokens& special_tokens() const;
  const std::string& chat_template() const;  // The model's own Jinja text, or empty.

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace shardfit
