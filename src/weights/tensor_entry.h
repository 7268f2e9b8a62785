// What the readers of the weight formats have in common.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"

namespace shardfit {

struct TensorEntry {
  std::string type_name;       // As the format spells it: "BF16", "LongStorage", ...
  std::optional<DType> dtype;  // Empty for a type that shardfit does not compute with.
  std::vector<int64_t> shape;
  Bytes offset;  // From the start of the file.
  Bytes size;    // Of its elements.
  bool row_major = true;
};

using TensorEntries = std::map<std::string, TensorEntry>;  // By name.

constexpr std::string_view kDownloadAgain = "Delete the file and download it again.";

// Throws the UserError for a malformed weight file.
[[noreturn]] void damaged(const Path& path, std::string_view cause);

// The first bytes of a weight file, at most 32. Throws UserError if it is a Git LFS pointer.
std::string read_signature(const File& file);

}  // namespace shardfit
