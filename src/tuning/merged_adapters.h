// Adapters that are added to the base weights as those are read: for `export`, and below the adapter that is trained.
#pragma once

#include <string>
#include <vector>

#include "tuning/saved_adapter.h"

namespace shardfit {

// Beside an adapter that was trained on top of others. It names them, and the model below them.
constexpr const char* kBaseAdaptersFile = "shardfit_base_adapters.json";

// `weights` with the adapters applied in order. The sums are in fp32, and a read holds one matrix's adapter.
WeightIndex with_adapters(WeightIndex weights, const ModelSpec& spec, const std::vector<SavedAdapter>& adapters);

std::string base_adapters_text(const std::string& model, const std::vector<Path>& adapters);  // Of that file.

// Puts those that the first adapter was trained on top of before it. If `model` is given, and is another than theirs,
// it is taken to have them merged, with a warning. Throws UserError.
void add_base_adapters(std::vector<Path>& adapters, const std::string& model, std::vector<std::string>& warnings);

}  // namespace shardfit
