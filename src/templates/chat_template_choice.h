// Which template a job trains with.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "templates/chat_template.h"
#include "templates/jinja.h"

namespace shardfit {

// The one that the job names or describes, or that a model without Jinja needs, not yet fitted. Empty where the model's
// own Jinja is to be run. Throws UserError.
std::optional<ChatTemplate> choose_template(const DataSettings& settings, const Tokenizer& tokenizer,
                                            const ModelFacts& model, std::vector<std::string>& notes,
                                            std::vector<std::string>& warnings);

// What the model's Jinja was made from, if make_jinja() wrote it and nobody has edited it since.
std::optional<JinjaOrigin> trained_template(const Tokenizer& tokenizer, const ModelFacts& model);

}  // namespace shardfit
