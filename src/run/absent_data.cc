#include "run/absent_data.h"

#include "dataset/dataset.h"
#include "rows/dataset_info.h"

namespace shardfit {

std::vector<std::string> find_absent_datasets(const DataSettings& settings, const ModelFacts& model) {
  std::vector<std::string> absent;
  DataSettings present = settings;
  present.datasets = present.evaluation_datasets = {};
  present.mixing = Mixing::kConcatenate;
  present.interleave_probabilities.clear();
  present.val_size = 0;
  for (const std::vector<std::string>* names : {&settings.datasets, &settings.evaluation_datasets}) {
    for (const std::string& name : *names) (is_elsewhere(name, settings) ? absent : present.datasets).push_back(name);
  }
  if (!absent.empty() && !present.datasets.empty()) count_rows(present, model);
  return absent;
}

}  // namespace shardfit
