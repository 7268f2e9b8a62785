// How answers are drawn and where they end: as the job says, else the model's generation_config.json, else
// transformers.
#pragma once

#include <string>
#include <vector>

#include "config/job.h"
#include "generate/sampler.h"

namespace shardfit {

struct Decoding {
  Sampling sampling;
  int64_t max_new_tokens = 0;
  std::vector<int32_t> stop_ids;
  bool skip_special_tokens = true;
};

// The file is that of the job's adapter if it has one, and otherwise the one in `model_folder`. Its end tokens stop an
// answer as well as `template_stops`. Adds a warning for what it asks in vain. Throws UserError.
Decoding choose_decoding(const Job& job, const Path& model_folder, std::vector<int32_t> template_stops,
                         std::vector<std::string>& warnings);

// "greedy", "temperature 0.7, top_p 0.8".
std::string describe(const Sampling& sampling);

}  // namespace shardfit
