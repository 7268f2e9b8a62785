// Finds tokens that a model was never taught to write.
//
// A base model often has a chat format's tokens without having seen them. Pretraining pushes the head's rows of all
// such tokens the same way, so they end up alike, and no change below a frozen head can make one likelier than the
// rest.
#pragma once

#include <span>
#include <vector>

#include "tokenizer/tokenizer.h"
#include "weights/weight_index.h"

namespace shardfit {

// Those of `ids` whose rows of `head`, [vocabulary, width], all but equal the rows of other special or unused tokens.
// `own_stops` are those at which the model's own settings end generation, which suggests that it has learned them.
std::vector<int32_t> find_untrained_tokens(const StoredTensor& head, int64_t width, const Tokenizer& tokenizer,
                                           std::span<const int32_t> ids, std::span<const int32_t> own_stops);

}  // namespace shardfit
