// Which chat template a job uses: the one it names or describes, or else the model's own.
#pragma once

#include <string>
#include <vector>

#include "data/chat_template.h"

namespace shardfit {

// With the job's default system text. Adds a note on a template that the job did not name, and warnings on one that
// does not suit the model. Throws UserError.
ChatTemplate choose_template(const DataSettings& settings, const Tokenizer& tokenizer, const ModelFacts& model,
                             std::vector<std::string>& notes, std::vector<std::string>& warnings);

}  // namespace shardfit
