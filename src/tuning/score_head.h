// The head of a reward model, in the two forms that trainers save.
#pragma once

#include "arch/model_spec.h"

namespace shardfit {

constexpr const char* kValueHeadFile = "value_head.safetensors";

// Puts a score head in place of the output layer: that of transformers' ...ForSequenceClassification if `in_model`,
// and otherwise TRL's value head, beside which the output layer is saved as it was. Throws UserError.
void give_score_head(ModelSpec& spec, bool in_model, const Path& model_folder);

}  // namespace shardfit
