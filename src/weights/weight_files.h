// Which files of a model's folder hold its weights, and which tensors these list.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "weights/safetensors.h"
#include "weights/tensor_entry.h"

namespace shardfit {

constexpr const char* kPickledWeightsFile = "pytorch_model.bin";

// One file that holds all weights, or the index of their shards. The first of these that exists counts.
inline constexpr std::array<const char*, 4> kWeightEntryPoints = {kWeightsFile, kShardIndexFile, kPickledWeightsFile,
                                                                  "pytorch_model.bin.index.json"};

// The distinct shards that an index lists. Throws UserError.
std::vector<std::string> shards_of(const Path& index);

// A file of the weights that the folder lacks; empty if it has them all. Throws UserError for a broken index.
std::optional<std::string> missing_weight_file(const Path& folder);

// Of a safetensors or a .bin file. Throws UserError.
TensorEntries read_tensor_entries(const Path& file);

struct FolderEntry {
  Path file;
  TensorEntry entry;
};
using FolderEntries = std::map<std::string, FolderEntry>;  // By tensor name.

// Throws UserError.
FolderEntries read_folder_entries(const Path& folder);

}  // namespace shardfit
