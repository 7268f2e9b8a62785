// Cutting rows that have images. Only text is cut: an image stays whole, with its start and end token, unless its whole
// turn goes. Each function throws BadRow if the images leave no room.
#pragma once

#include <span>

#include "templates/encoding.h"

namespace shardfit {

void cut_text(EncodedRow& row, int64_t room, bool keeps_end);

// As LLaMA-Factory does, wherever that takes no image. A turn ends with a run of learned tokens.
void cut_text_of_turns(EncodedRow& row, int64_t room);

// As cut_alike().
void cut_text_alike(std::span<EncodedRow> rows, int64_t room);

}  // namespace shardfit
