// Which files of a model's folder hold its weights, and which tensors these list.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "weights/coding.h"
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
  std::shared_ptr<const Coding> coding = {};  // If there is one, `entry` describes the fp32 tensor that it decodes.
};
FolderEntry coded_entry(std::vector<int64_t> shape, std::shared_ptr<const Coding> coding);

using FolderEntries = std::map<std::string, FolderEntry>;  // By tensor name.

// A quantised tensor and its scales are one entry. Throws UserError.
FolderEntries read_folder_entries(const Path& folder);

}  // namespace shardfit
