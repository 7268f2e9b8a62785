// From a job's tuning settings to the tensors that are trained.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "config/job.h"
#include "tuning/saved_adapter.h"
#include "weights/weight_index.h"

namespace shardfit {

struct TuningInputs {
  int64_t tokens = 0;           // If the job adds tokens, the size of its tokenizer with them. Otherwise 0.
  int64_t unused_elements = 0;  // Of a head that an embedding job has left out.
  bool frozen = false;          // Nothing is trained: the model, and an adapter if one is given, only compute.
  bool resumes_frozen_embedding = false;  // The job goes on with a run that did not train the embedding.
};

struct TunedModel {
  ModelSpec spec;       // Its vocabulary may have grown.
  bool untied = false;  // Its head is a copy of the embedding that the weight files do not have.
  Tuning tuning;

  LoraConfig lora;  // The rest is for LoRA only.
  WeightIndex from_adapter;
  std::vector<SavedAdapter> merged;    // Into the base weights, as they are read.
  std::set<std::string> saved_frozen;  // Frozen tensors that are not the base model's.

  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// Reads no file but those of an adapter to start from. Throws UserError, also if nothing is left to train.
TunedModel tune_model(ModelSpec spec, const TuningSettings& settings, const TuningInputs& inputs = {});

// PEFT trains a copy of a module, so training either end of a tied matrix whole parts the two. Gives `spec` its own
// head then, and says whether it did.
bool untie_if_trained(ModelSpec& spec, const std::vector<std::string>& trained_whole);

// index_weights() for a spec that untie_if_trained() may have changed.
WeightIndex index_base_weights(const Path& model_folder, ModelSpec spec, bool untied);

// Where each tensor starts from: the model's files, or the adapter's.
WeightIndex index_weights(const Path& model_folder, const TunedModel& model);

}  // namespace shardfit
