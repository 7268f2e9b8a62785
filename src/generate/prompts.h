// Prompts are the starts of training rows, made by the same code, so that a model is asked exactly as it was taught.
#pragma once

#include <optional>
#include <span>

#include "arch/model_spec.h"
#include "dataset/dataset.h"

namespace shardfit {

struct SplitRow {
  std::span<const int32_t> prompt;
  std::span<const int32_t> answer;  // With what ends it.
};

// Splits a row before its last run of learned tokens. The prompt is empty if there is none, or the row starts with it.
SplitRow split_at_last_answer(std::span<const int32_t> ids, std::span<const int32_t> labels, const ModelSpec& spec);

// Fills in what `settings` leave open from the record of how the model was trained: the one in its chat template or
// its tokenizer's settings, or else ms-swift's args.json in `folder`. Returns whether there is a record of this
// template. Throws UserError.
bool adopt_trained_template(const Tokenizer& tokenizer, const ModelFacts& model, const Path& folder,
                            std::optional<bool> enable_thinking, DataSettings& settings);

}  // namespace shardfit
