// Everything in a saved folder but the weights.
#pragma once

#include <vector>

#include "launch/engine.h"
#include "tuning/tuned_model.h"

namespace shardfit {

// Holds references.
struct SideFileSources {
  const Job& job;
  const TunedModel& model;
  const Path& model_folder;
  const Path& tokenizer_folder;
  const Tokenizer* tokenizer;  // Null if the folder has none.
  const ChatFormat* chat;      // Null: the tokenizer keeps the roles and the template that it came with.
};

// What the data loader needs to know of the job's model.
ModelFacts facts_of(const Job& job, const ModelSpec& spec, const Path& model_folder);

// Throws UserError for a source that is broken, and RunError if there is no temporary folder to write to.
std::vector<SideFile> make_side_files(const SideFileSources& sources);

}  // namespace shardfit
