// A PEFT adapter on disk, matched to a model.
#pragma once

#include <map>
#include <string>

#include "tuning/lora_config.h"
#include "weights/weight_index.h"

namespace shardfit {

struct SavedAdapter {
  LoraConfig config;                        // Its patterns name each module that differs, in a form that can be saved.
  std::map<std::string, Adapter> adapters;  // By matrix: those that the file has an A and a B for.
  WeightIndex pairs;                        // By adapter_tensor() name.
  // Tensors that replace the model's. A head is here, as head_tensor(), also where the model ties it.
  WeightIndex whole;
};

// The head, whether or not the model has one of its own.
TensorSpec head_tensor(const ModelSpec& spec);

// Reads headers only. Gives `spec` the adapter's vocabulary, if that is larger, and its tower, if that is adapted.
// Throws UserError for an adapter that is damaged, unsupported, or made for another model.
SavedAdapter read_adapter(const Path& folder, ModelSpec& spec);

}  // namespace shardfit
