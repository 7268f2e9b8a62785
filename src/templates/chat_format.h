// What templates are told of a model, and what they tell the saved model.
#pragma once

#include <string>
#include <vector>

#include "base/image_format.h"
#include "config/job.h"
#include "tokenizer/tokenizer.h"

namespace shardfit {

// What turning texts into rows needs to know of the model.
struct ModelFacts {
  int64_t vocabulary = 0;  // Every id is below this.
  std::string model_type;
  std::string name;
  int64_t max_positions = 0;      // The cutoff, where cutoff_len is 0.
  int64_t position_limit = 0;     // If positive, no row may be longer: the cutoff is lowered to it.
  std::vector<int32_t> stop_ids;  // The eos_token_id of its generation_config.json, or else of its config.json.
  Path folder;
  bool shares_prompts = false;        // Two answers can follow one copy of their prompt.
  std::optional<ImageFormat> images;  // Empty if it reads none.
  std::string no_images;              // Why not, if it was made to.
  std::string wrapper_type;           // The model_type of a whole model that holds this decoder, or empty.
};

// What the saved model needs so that it is prompted, and stops, as it was trained.
struct ChatFormat {
  SpecialTokens special_tokens;  // After the template's replacements.
  int32_t pad_id = 0;
  std::vector<int32_t> stop_ids;  // eos first.
  std::string jinja;  // Renders a conversation as the training rows were rendered. Empty: the model keeps its own.
  std::string template_name;  // Empty for the model's own.
};

}  // namespace shardfit
