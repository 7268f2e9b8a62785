#include "checkpoint/unused_tensors.h"

#include <map>

namespace shardfit {

std::vector<UnusedTensor> open_unused_tensors(const PreparedJob& prepared) {
  std::vector<UnusedTensor> unused;
  if (!prepared.tuning.adapters.empty() || prepared.spec.unused_prefixes.empty()) return unused;
  std::map<Path, std::shared_ptr<const File>> files;
  for (StoredEntry& entry : index_unused(prepared.model_folder, prepared.spec)) {
    std::shared_ptr<const File>& file = files[entry.tensor.file];
    if (!file) file = std::make_shared<const File>(File::open_for_reading(entry.tensor.file));
    unused.push_back({std::move(entry), file});
  }
  return unused;
}

}  // namespace shardfit
