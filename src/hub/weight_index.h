// Where each tensor of a model lies in its safetensors files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"
#include "hub/model_spec.h"

namespace shardfit {

struct StoredTensor {
  Path file;
  Bytes offset;  // Of its first element, from the start of the file.
  DType dtype = DType::kFloat32;
  int64_t elements = 0;  // In the file, row-major.
  // For a vocabulary that has grown: the row that each row beyond those elements starts as.
  std::vector<float> new_row;
};

// By the names of ModelSpec::all_tensors(); it has exactly those.
using WeightIndex = std::map<std::string, StoredTensor>;

// Reads headers only. Throws UserError for a missing, truncated or malformed file, and for a tensor that is absent, of
// another shape than `spec` says, of an unsupported type, or unexpected.
WeightIndex index_weights(const Path& model_folder, const ModelSpec& spec);

}  // namespace shardfit
