// Rows that are a prompt and an answer, as preference training cuts and joins them. The answer is all from the first
// learned token on.
#pragma once

#include <span>

#include "templates/encoding.h"

namespace shardfit {

struct TurnSizes {
  int64_t prompt = 0;
  int64_t answer = 0;
};

// Shares `room` tokens between a prompt and its answer, as LLaMA-Factory does. One that takes under half is kept whole;
// otherwise both are cut in proportion.
TurnSizes share_room(TurnSizes whole, int64_t room);

// As many of those tokens as `from` has, with the images that start among them.
void append_tokens(EncodedRow& to, const EncodedRow& from, int64_t begin, int64_t end);

// Cuts the ends of prompts and answers alike, by the longest of each. An answer keeps at least one token.
void cut_alike(std::span<EncodedRow> rows, int64_t room);

// The prompt of one with the answer of another, cut to `room`.
EncodedRow mismatched_row(const EncodedRow& prompted, const EncodedRow& answered, int64_t room);

// One row that holds both. With `shares_start`, it has what they begin with once.
EncodedRow forked_row(EncodedRow first, const EncodedRow& second, bool shares_start);

}  // namespace shardfit
