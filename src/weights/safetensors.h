// The headers of safetensors files, and the index of a sharded model.
//
// A file is a little-endian 64-bit length, that many bytes of JSON, and then the tensors.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "arch/model_spec.h"
#include "base/dtype.h"
#include "base/files.h"
#include "weights/tensor_entry.h"

namespace shardfit {

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kShardIndexFile = "model.safetensors.index.json";  // Counts only if there is no kWeightsFile.
constexpr Bytes kMaxSafetensorsHeader = mib(32);

// The tensors are checked to cover the rest of the file exactly. Throws UserError.
TensorEntries read_safetensors_header(const Path& path);

// The bytes that precede `tensors` when these are stored back to back in that order. The size is a multiple of 8.
// A tensor has the type `dtype`, unless `own_types` names it.
std::string safetensors_header(const std::vector<TensorSpec>& tensors, DType dtype,
                               const std::map<std::string, DType>& own_types = {});

// The same for tensors of any type.
struct HeaderEntry {
  std::string name;
  std::string_view type;  // "U8"
  std::vector<int64_t> shape;
  Bytes size;
};
std::string safetensors_header(const std::vector<HeaderEntry>& entries);

// From tensor name to the name of its shard, which stays inside the index's folder. Throws UserError.
std::map<std::string, std::string> read_shard_index(const Path& path);

}  // namespace shardfit
