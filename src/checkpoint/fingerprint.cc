#include "checkpoint/fingerprint.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/json.h"
#include "base/text.h"
#include "dataset/checksum.h"
#include "tuning/expert_adapters.h"
#include "tuning/lora_config.h"
#include "weights/elements.h"

namespace shardfit {
namespace {

constexpr std::size_t kLongestValue = 80;  // Of config.json. A longer one is known by its checksum.
constexpr std::size_t kMostNamed = 3;

// Saving a model again changes these, and none changes what is computed.
const std::set<std::string, std::less<>> kIdleKeys = {"_name_or_path", "dtype", "torch_dtype", "transformers_version",
                                                      "use_cache"};

template <class Items>
void add_list(Checksum& checksum, const Items& items) {
  const int64_t count = std::ssize(items);
  checksum.add(std::as_bytes(std::span(&count, 1)));
  checksum.add(std::as_bytes(std::span(items)));
}

std::string file_of_row(const TokenRows& rows, int64_t row) {
  const std::string origin = rows.origin(row);
  return origin.substr(0, origin.rfind(':'));
}

std::set<std::string> data_files(const Dataset& dataset) {
  std::set<std::string> files;
  for (const TokenRows* rows : {&dataset.train, &dataset.evaluation}) {
    for (int64_t row = 0; row < rows->count(); ++row) files.insert(file_of_row(*rows, row));
  }
  return files;
}

bool describes_tokens(const std::string& name) {
  return name.starts_with("tokenizer") || name.starts_with("chat_template") || name == "vocab.json" ||
         name == "merges.txt" || name == "added_tokens.json" || name == "special_tokens_map.json";
}

std::string setting_text(const std::string& value) {
  return value == "null" ? "not set" : value.size() > kLongestValue ? in_quotes(value, kLongestValue) : value;
}

RowsFingerprint fingerprint_of(const TokenRows& rows, const Examples& examples) {
  Checksum all;
  std::map<std::string, Checksum> by_file;
  for (int64_t row = 0; row < rows.count(); ++row) {
    for (Checksum* checksum : {&all, &by_file[Path(file_of_row(rows, row)).filename()]}) {
      add_list(*checksum, rows.ids(row));
      add_list(*checksum, rows.labels(row));
      if (!rows.weights(row).empty()) add_list(*checksum, rows.weights(row));
      if (rows.sizes()[row].patches > 0) {
        add_list(*checksum, rows.images(row));
        add_list(*checksum, rows.image_digests(row));
      }
      if (const Fork fork = rows.fork(row); fork.second > 0) add_list(*checksum, std::array{fork.shared, fork.second});
    }
  }
  add_list(all, examples.starts);
  add_list(all, examples.rows);
  add_list(all, examples.scores);
  RowsFingerprint fingerprint{examples.count(rows.count()), all.hex()};
  for (const auto& [name, checksum] : by_file) fingerprint.files[name] = checksum.hex();
  return fingerprint;
}

Facts config_of(const Path& model_folder) {
  const Json config = read_json_object(model_folder / "config.json");
  Facts facts;
  for (const auto& [key, value] : config.items()) {
    if (kIdleKeys.contains(key)) continue;
    const std::string text = nlohmann::json(value).dump();  // With its keys sorted.
    facts[key] = text.size() > kLongestValue ? checksum_of(text) : text;
  }
  return facts;
}

Facts tuning_of(const PreparedJob& prepared) {
  Facts facts;
  for (const TensorSpec& tensor : trained_tensors(prepared)) facts[tensor.name] = Json(tensor.shape).dump();
  for (const auto& [matrix, adapter] : prepared.tuning.adapters) {
    facts[adapter_tensor(matrix, 'B')] += fmt::format(" scaled by {:.9g}", adapter.scale);
  }
  return facts;
}

// The models of different runs often have one name. The start of each tensor tells them apart, and is quickly read.
std::string sampled_checksum(const ModelSpec& spec, const WeightIndex& weights) {
  constexpr int64_t kElementsOfEach = 256;
  Checksum checksum;
  std::vector<float> values;
  for (const TensorSpec& tensor : spec.all_tensors()) {
    values.resize(std::min(kElementsOfEach, tensor.elements()));
    read_elements(weights.at(tensor.name), 0, values);
    checksum.add(std::as_bytes(std::span(values)));
  }
  return checksum.hex();
}

// The keys that only one has, or whose values differ.
std::vector<std::string> differing_keys(const Facts& saved, const Facts& now) {
  std::vector<Facts::value_type> entries;
  std::ranges::set_symmetric_difference(saved, now, std::back_inserter(entries));
  std::vector<std::string> keys;
  for (const auto& [key, value] : entries) {
    if (keys.empty() || keys.back() != key) keys.push_back(key);
  }
  return keys;
}

std::optional<std::string> changed_values(const Facts& saved, const Facts& now, const std::string& absent) {
  const auto value_in = [&absent](const Facts& facts, const std::string& key) {
    return facts.contains(key) ? facts.at(key) : absent;
  };
  std::vector<std::string> changes;
  for (const std::string& key : differing_keys(saved, now)) {
    changes.push_back(fmt::format("{} was {} and is {}", key, value_in(saved, key), value_in(now, key)));
  }
  return changes.empty() ? std::nullopt : std::optional(first_few(changes, kMostNamed));
}

}  // namespace

std::vector<TensorSpec> trained_tensors(const PreparedJob& prepared) {
  std::vector<TensorSpec> trained;
  for (const TensorSpec& tensor : prepared.spec.all_tensors()) {
    if (!prepared.tuning.frozen.contains(tensor.name)) trained.push_back(tensor);
    const auto adapter = prepared.tuning.adapters.find(tensor.name);
    if (adapter == prepared.tuning.adapters.end()) continue;
    for (const TensorSpec& half : adapter_pair(tensor, adapter->second.rank)) trained.push_back(half);
  }
  for (const StackAdapterTensor& half : stack_adapter_tensors(prepared.spec, prepared.tuning))
    trained.push_back(half.tensor);
  return trained;
}

Fingerprint fingerprint_of(const PreparedJob& prepared) {
  const Dataset& dataset = prepared.dataset;
  return {.train = fingerprint_of(dataset.train, dataset.train_examples),
          .evaluation = fingerprint_of(dataset.evaluation, dataset.evaluation_examples),
          .config = config_of(prepared.model_folder),
          .trained = tuning_of(prepared)};
}

std::set<Path> input_files(const PreparedJob& prepared) {
  const std::set<std::string> data = data_files(prepared.dataset);
  std::set<Path> files(data.begin(), data.end());
  files.insert(prepared.job.data.dir / "dataset_info.json");
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(prepared.model_folder, absent)) {
    if (describes_tokens(entry.path().filename())) files.insert(entry.path());
  }
  std::erase_if(files, [](const Path& file) { return !is_file(file); });
  return files;
}

Facts input_checksums(const PreparedJob& prepared) {
  Facts facts;
  const std::set<std::string> data = data_files(prepared.dataset);
  for (const Path& file : input_files(prepared)) {
    const bool is_streamed = prepared.job.data.streamed_samples > 0 && data.contains(file);  // It may be endless.
    facts[file.filename()] +=
        is_streamed ? checksum_of(std::to_string(std::filesystem::last_write_time(file).time_since_epoch().count()))
                    : checksum_of(File::open_for_reading(file));
  }
  for (const std::string& address : data) {  // That of a file on a hub has its version.
    if (!is_file(address)) facts[Path(address).filename()] += checksum_of(address);
  }
  for (const Path& adapter : prepared.job.tuning.adapters) facts[kStartAdapter] += adapter_checksum(adapter);
  if (std::string reference = reference_checksum(prepared); !reference.empty())
    facts[kReference] = std::move(reference);
  return facts;
}

std::string reference_checksum(const PreparedJob& prepared) {
  const PreferenceSettings& settings = prepared.job.preference;
  std::string checksum;
  if (!settings.has_reference) return checksum;
  if (!settings.reference_model.empty()) {
    checksum = sampled_checksum(prepared.spec, prepared.reference ? *prepared.reference : prepared.weights);
  }
  for (const Path& adapter : settings.reference_adapters) checksum += adapter_checksum(adapter);
  return checksum;
}

std::string adapter_checksum(const Path& folder) {
  const Path file = folder / kAdapterWeightsFile;
  return checksum_of(File::open_for_reading(is_there(file) ? file : folder / "adapter_model.bin"));
}

Facts facts_in(const Json& object) {
  Facts facts;
  for (const auto& [key, value] : object.items())
    facts[key] = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return facts;
}

std::vector<std::string> changed_settings(const Facts& saved, const Facts& now) {
  std::vector<std::string> changes;
  for (const std::string& key : differing_keys(saved, now)) {
    if (!saved.contains(key) || !now.contains(key)) continue;
    changes.push_back(fmt::format("{} was {} and is {}", key, setting_text(saved.at(key)), setting_text(now.at(key))));
  }
  return changes;
}

Facts base_checksums(const PreparedJob& prepared, int rank, int ranks, const ShareText& share) {
  std::vector<int64_t> dealt(ranks);  // Elements.
  std::vector<std::vector<std::string>> names(ranks);
  std::string own;
  for (const TensorSpec& tensor : prepared.spec.all_tensors()) {
    if (!prepared.tuning.adapters.empty() && !prepared.tuning.frozen.contains(tensor.name)) continue;
    if (prepared.spec.is_score(tensor.name)) continue;  // The files need not have it.
    const auto reader = std::ranges::min_element(dealt) - dealt.begin();
    dealt[reader] += tensor.elements();
    names[reader].push_back(tensor.name);
    if (reader != rank) continue;
    Checksum checksum;
    for (const FileRange& range : prepared.weights.at(tensor.name).ranges()) {
      checksum.add(File::open_for_reading(range.file), range.offset, range.size);
    }
    own += checksum.hex();
  }
  const std::vector<std::string> all = share(own);
  Facts facts;
  for (int reader = 0; reader < ranks; ++reader) {
    SHARDFIT_ASSERT(all[reader].size() == names[reader].size() * kChecksumDigits);
    for (std::size_t i = 0; i < names[reader].size(); ++i) {
      facts[names[reader][i]] = all[reader].substr(i * kChecksumDigits, kChecksumDigits);
    }
  }
  return facts;
}

std::optional<std::string> changed_rows(const RowsFingerprint& saved, const RowsFingerprint& now) {
  if (saved.checksum == now.checksum) return std::nullopt;
  std::vector<std::string> changes;
  for (const std::string& file : differing_keys(saved.files, now.files)) {
    changes.push_back(!now.files.contains(file)     ? file + " is no longer used"
                      : !saved.files.contains(file) ? file + " is new"
                                                    : "the rows of " + file + " differ");
  }
  if (saved.examples != now.examples) {
    changes.insert(changes.begin(),
                   fmt::format("it had {} and has {}", counted(saved.examples, "row"), with_commas(now.examples)));
  }
  return changes.empty() ? "its rows are ordered, packed or labelled in another way" : first_few(changes, kMostNamed);
}

std::optional<std::string> changed_config(const Facts& saved, const Facts& now) {
  return changed_values(saved, now, "absent");
}

std::optional<std::string> changed_tuning(const Facts& saved, const Facts& now) {
  return changed_values(saved, now, "not trained");
}

std::optional<std::string> changed_base(const Facts& saved, const Facts& now) {
  const std::vector<std::string> tensors = differing_keys(saved, now);
  if (tensors.empty()) return std::nullopt;
  return fmt::format("{} {} other values", first_few(tensors, kMostNamed), tensors.size() == 1 ? "has" : "have");
}

}  // namespace shardfit
