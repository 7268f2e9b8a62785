// One prompt, as it grows by its answer's tokens.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "generate/decoding.h"

namespace shardfit {

class Answer {
 public:
  // `prompt` is shorter than `context`, the most tokens of both together. `decoding` outlives the object. The draws
  // depend on `random_key` alone, not on what else is being answered.
  Answer(std::vector<int32_t> prompt, const Decoding& decoding, int64_t context, std::uint64_t random_key);

  void extend(std::span<float> logits);  // Those that follow ids(), while it has not ended. Overwrites them.

  bool ended() const { return stopped_ || std::ssize(generated()) == most_tokens_; }
  bool stopped() const { return stopped_; }  // By a stop token, and not for lack of room.

  std::span<const int32_t> ids() const { return ids_; }
  std::span<const int32_t> prompt() const { return ids().first(prompt_size_); }
  std::span<const int32_t> generated() const { return ids().subspan(prompt_size_); }  // With its stop token.

 private:
  const Decoding& decoding_;
  std::vector<int32_t> ids_;
  int64_t prompt_size_;
  int64_t most_tokens_;
  std::uint64_t random_key_;
  bool stopped_ = false;
};

}  // namespace shardfit
