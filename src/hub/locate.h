// From a model's name to a folder on this machine.
#pragma once

#include <string>

#include "base/files.h"

namespace shardfit {

// Each includes those before it.
enum class ModelFiles { kConfig, kTokenizer, kWeights };

struct ModelRequest {
  std::string name_or_path;  // A folder, or a Hugging Face id: "owner/name" or "hf://owner/name".
  std::string revision = "main";
  Path cache_dir;  // Empty: the standard cache.
  ModelFiles files = ModelFiles::kWeights;
  bool show_progress = true;
};

// Returns a folder as it is. For an id, downloads what the cache lacks and returns the snapshot; tokenizer files are
// taken if the repository has them. Several processes may ask at once. Leaves no thread behind, so the caller may fork.
// One process asks the Hub about a revision once, so its calls agree on the commit.
// Throws UserError for a model that cannot be had, and RunError for a transfer that keeps failing.
Path locate_model(const ModelRequest& request);

}  // namespace shardfit
