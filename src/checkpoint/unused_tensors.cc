#include "checkpoint/unused_tensors.h"

#include <map>

#include "weights/mean_row.h"

namespace shardfit {
namespace {

// A reward model carries an output layer along, which must have as many rows as the saved config says.
void grow_with_vocabulary(StoredEntry& entry, const ModelSpec& spec) {
  if (spec.vocabulary == spec.stored_vocabulary || !entry.name.ends_with(spec.head_module + ".weight")) return;
  if (entry.shape != std::vector{spec.stored_vocabulary, spec.hidden}) return;
  entry.tensor.new_row = mean_row(entry.tensor, spec.hidden);
  entry.shape.front() = spec.vocabulary;
}

}  // namespace

std::vector<UnusedTensor> open_unused_tensors(const PreparedJob& prepared) {
  std::vector<UnusedTensor> unused;
  if (!prepared.tuning.adapters.empty() || prepared.spec.unused_prefixes.empty()) return unused;
  std::map<Path, std::shared_ptr<const File>> files;
  for (StoredEntry& entry : index_unused(prepared.model_folder, prepared.spec)) {
    std::shared_ptr<const File>& file = files[entry.tensor.file];
    if (!file) file = std::make_shared<const File>(File::open_for_reading(entry.tensor.file));
    grow_with_vocabulary(entry, prepared.spec);
    unused.push_back({std::move(entry), file});
  }
  return unused;
}

}  // namespace shardfit
