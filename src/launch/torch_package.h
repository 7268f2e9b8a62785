// Finds the torch wheel whose libraries the engine needs, without starting Python.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace shardfit {

struct TorchBuild {
  std::string release;  // "2.11": the operators that shardfit calls change between minor releases.
  int cuda_major = 0;   // 0: none, or, of a need, any.
};

// The folders in which a Python that is installed under `prefix` would look for packages, in its order: PYTHONPATH, the
// prefix's own, and, unless that is a closed venv, the user's and the system's. Each is followed by the paths in its
// .pth files.
std::vector<Path> package_folders(const Path& prefix);

// The first of `candidates` that is a torch package which meets `need`. Throws UserError, which names those that do
// not.
Path choose_torch(const std::vector<Path>& candidates, const TorchBuild& need);

}  // namespace shardfit
