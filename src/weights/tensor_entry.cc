#include "weights/tensor_entry.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"

namespace shardfit {

void damaged(const Path& path, std::string_view cause) {
  throw UserError(fmt::format("{}: the file is damaged: {}. {}", path.string(), cause, kDownloadAgain));
}

std::string read_signature(const File& file) {
  std::string start(std::min<int64_t>(file.size().count, 32), '\0');
  file.read_at({0}, start.data(), {std::ssize(start)});
  if (start.starts_with("version https://git-lfs")) {
    throw UserError(fmt::format("{}: this is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.",
                                file.path().string()));
  }
  return start;
}

}  // namespace shardfit
