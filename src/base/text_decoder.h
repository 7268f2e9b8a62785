// The bytes of a text file to UTF-8, by the encoding that its byte-order mark declares.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/files.h"

namespace shardfit {

// Takes one file, whole or in consecutive blocks. A file without a mark is UTF-8, which is passed on unchecked.
class TextDecoder {
 public:
  // Appends `block` to `text`, without the mark. The first block has the file's first four bytes, if it has so many;
  // later ones may end anywhere. False if the file is broken: `text` then ends just before the place.
  [[nodiscard]] bool append(std::string_view block, bool is_last, std::string& text);

  std::string_view encoding() const { return encoding_; }  // Such as "UTF-16LE". Known from the first block on.

 private:
  struct Close {
    void operator()(void* converter) const;
  };

  std::string_view encoding_;
  std::unique_ptr<void, Close> converter_;  // iconv's. Null for UTF-8.
  std::string pending_;                     // The start of a character that a block cut.
};

// The whole file, decoded. Throws UserError, also if it is broken, is not text or is larger than `limit`.
std::string read_decoded(const Path& path, Bytes limit);

}  // namespace shardfit
