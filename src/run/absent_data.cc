#include "run/absent_data.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "dataset/dataset.h"

namespace shardfit {
namespace {

// An entry that is malformed is not absent: reading it says what is wrong.
bool entry_is_absent(const Json& entry, const Path& dir) {
  for (const char* key : {"hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"}) {
    if (entry.contains(key) && entry.at(key).is_string()) return true;
  }
  const auto file = entry.find("file_name");
  return file != entry.end() && file->is_string() && !is_there(dir / file->get<std::string>());
}

// Looks where find_sources() does, in the same order.
bool is_absent(const std::string& written, const DataSettings& settings) {
  const std::string name = is_there(written) ? written : written.substr(0, written.rfind('#'));
  if (settings.rules.paths_come_first && is_there(name)) return false;
  if (const Path registry = settings.dir / "dataset_info.json"; is_there(registry)) {
    const Json info = read_json_object(registry);
    for (const std::string& key : {written, name}) {
      if (info.contains(key)) return entry_is_absent(info.at(key), settings.dir);
    }
  }
  return !is_there(name) && !is_there(settings.dir / name);
}

}  // namespace

std::vector<std::string> find_absent_datasets(const DataSettings& settings) {
  std::vector<std::string> absent;
  DataSettings present = settings;
  present.datasets = present.evaluation_datasets = {};
  present.mixing = Mixing::kConcatenate;
  present.interleave_probabilities.clear();
  present.val_size = 0;
  for (const std::vector<std::string>* names : {&settings.datasets, &settings.evaluation_datasets}) {
    for (const std::string& name : *names) (is_absent(name, settings) ? absent : present.datasets).push_back(name);
  }
  if (!absent.empty() && !present.datasets.empty()) count_rows(present);
  return absent;
}

}  // namespace shardfit
