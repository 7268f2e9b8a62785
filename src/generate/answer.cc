#include "generate/answer.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace shardfit {

Answer::Answer(std::vector<int32_t> prompt, const Decoding& decoding, int64_t context, std::uint64_t random_key)
    : decoding_(decoding),
      ids_(std::move(prompt)),
      prompt_size_(std::ssize(ids_)),
      most_tokens_(std::min(decoding.max_new_tokens, context - prompt_size_)),
      random_key_(random_key) {
  SHARDFIT_ASSERT(prompt_size_ > 0 && most_tokens_ > 0);
}

void Answer::extend(std::span<float> logits) {
  SHARDFIT_ASSERT(!ended());
  const int32_t id = pick_token(logits, ids_, decoding_.sampling, random_bits(random_key_, generated().size()));
  ids_.push_back(id);
  stopped_ = std::ranges::count(decoding_.stop_ids, id) > 0;
}

}  // namespace shardfit
