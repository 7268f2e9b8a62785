// From a model's name to a folder on this machine.
#pragma once

#include <string>

#include "base/files.h"
#include "base/secret.h"

namespace shardfit {

// Each includes those before it.
enum class ModelFiles { kConfig, kTokenizer, kWeights };

// kAny takes a whole copy from ModelScope's cache, and otherwise asks Hugging Face.
enum class ModelSource { kAny, kHuggingFace, kModelScope };

struct ModelRequest {
  std::string name_or_path;  // A folder, or an id: "owner/name", or "hf://owner/name" for Hugging Face's.
  std::string revision = "main";
  Path cache_dir;  // Empty: the hub's standard cache.
  ModelFiles files = ModelFiles::kWeights;
  bool show_progress = true;
  ModelSource source = ModelSource::kAny;
  Secret hugging_face_token;  // Empty: the hub's client finds the user's.
  Secret modelscope_token;
};

// Returns a folder as it is. For an id, has the hub's own client download what its cache lacks, in a Python process
// that has ended on return. One process asks about a revision once, so its calls agree on the commit. Throws UserError
// for a model that cannot be had, and RunError for a transfer that fails.
Path locate_model(const ModelRequest& request);

}  // namespace shardfit
