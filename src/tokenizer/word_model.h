// The last stage of encoding, which turns one word into ids.
#pragma once

#include <string_view>
#include <vector>

#include "tokenizer/vocabulary.h"

namespace shardfit {

// Any number of threads may use one at once.
class WordModel {
 public:
  virtual ~WordModel() = default;

  // Appends the ids of `word`: valid UTF-8, not empty, of fewer than 2^31 bytes. Where the pipeline cuts no words, it
  // is all the text between two added tokens.
  virtual void encode(std::string_view word, std::vector<int32_t>& ids) const = 0;

  virtual const Vocabulary& vocabulary() const = 0;
};

}  // namespace shardfit
