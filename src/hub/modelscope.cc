#include "hub/modelscope.h"

#include <vector>

#include "base/text.h"
#include "hub/cache.h"
#include "hub/weight_files.h"

namespace shardfit {
namespace {

// Newest layout first.
std::vector<Path> candidates(const std::string& id, const ModelRequest& request) {
  const std::string owner = id.substr(0, id.find('/'));
  const std::string name = id.substr(owner.size() + 1);
  std::string masked;
  for (const char c : name) masked += c == '.' ? "___" : std::string(1, c);
  const std::string revision = request.revision == "main" ? "master" : request.revision;

  std::vector<Path> roots;
  if (!request.cache_dir.empty()) roots.push_back(request.cache_dir);
  if (const auto root = folder_in("MODELSCOPE_CACHE")) {
    roots.push_back(*root);
  } else if (const auto home = environment("HOME")) {
    roots.push_back(Path(*home) / ".cache/modelscope");
  }

  std::vector<Path> folders;
  for (const Path& root : roots) {
    folders.push_back(root / "models" / std::string(owner).append("--").append(name) / "snapshots" / revision);
    if (revision != "master") continue;  // The older layouts do not say which revision they hold.
    for (const char* part : {"hub/models", "models", "hub", ""}) folders.push_back(root / part / owner / masked);
  }
  return folders;
}

}  // namespace

std::optional<Path> find_in_modelscope(const std::string& id, const ModelRequest& request) {
  for (const Path& folder : candidates(id, request)) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(folder / "config.json", ignored)) continue;
    if (request.files != ModelFiles::kWeights || !missing_weight_file(folder)) return folder;
  }
  return std::nullopt;
}

}  // namespace shardfit
