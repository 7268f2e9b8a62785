#include "train/agreement.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "config/job_fields.h"
#include "dataset/checksum.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr Bytes kSampled{4096};  // Of each weight. Enough to tell a model from its tuned descendant.
constexpr std::size_t kMostDifferences = 3;

// All that ranks must do alike, beside reading the same rows.
json settings_of(const PreparedJob& prepared) {
  json settings = job_fields(prepared.job, kOnBatch | kOnLength | kOnUpdate | kOnPrecision | kOnOrder | kOnRanks);
  // Each node may keep them under other names.
  for (const char* key : {"adapter_name_or_path", "merged_adapters"}) settings.erase(key);
  settings["do_train"] = prepared.trains();
  settings["lora_dropout"] = prepared.tuning.dropout;
  return settings;
}

json weights_of(const PreparedJob& prepared) {
  json samples = json::object();
  for (const auto& [name, stored] : prepared.weights) {
    const Bytes size = stored.ranges().front().size;
    const Bytes sampled = std::min(size, kSampled);
    Checksum checksum;
    checksum.add(File::open_for_reading(stored.file), stored.offset + (size - sampled) / 2, sampled);
    samples[name] = checksum.hex();
  }
  return samples;
}

// A part whose values are checksums only names its keys.
struct Part {
  const char* key;
  const char* noun;
  bool shows_values;
};

// Causes come before what follows from them.
constexpr std::array kParts{Part{"settings", "another job", true},
                            Part{"config", "another model, by its config.json", true},
                            Part{"weights", "other weights", false},
                            Part{"trained", "other tensors to train", true},
                            Part{"counts", "other data", true},
                            Part{"files", "other data, or other rules for its tokens", false},
                            Part{"rows", "the same data in another order or packing", false}};

std::string shown(const json& part, const std::string& key) {
  const json value = part.value(key, json());
  return value.is_null() ? "not set" : value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace

std::string describe_job(const PreparedJob& prepared) {
  const Fingerprint fingerprint = fingerprint_of(prepared);
  json job;
  job["settings"] = settings_of(prepared);
  job["config"] = fingerprint.config;
  job["weights"] = weights_of(prepared);
  job["trained"] = fingerprint.trained;
  job["files"] = fingerprint.train.files;
  for (const auto& [file, checksum] : fingerprint.evaluation.files) job["files"][file + " (evaluation)"] = checksum;
  job["counts"]["the number of training rows"] = fingerprint.train.examples;
  job["counts"]["the number of evaluation rows"] = fingerprint.evaluation.examples;
  job["rows"]["the training set"] = fingerprint.train.checksum;
  job["rows"]["the evaluation set"] = fingerprint.evaluation.checksum;
  return job.dump(-1, ' ', false, json::error_handler_t::replace);  // A file's name need not be UTF-8.
}

void check_same_job(const std::string& own, int rank, const std::string& of_rank_0) {
  if (own == of_rank_0) return;
  const json here = json::parse(own);
  const json there = json::parse(of_rank_0);
  for (const Part& part : kParts) {
    const json& ours = here.at(part.key);
    const json theirs = there.value(part.key, json::object());
    json both = ours;
    both.update(theirs);
    std::vector<std::string> differences;
    for (const auto& entry : both.items()) {
      const std::string& key = entry.key();
      if (ours.value(key, json()) == theirs.value(key, json())) continue;
      differences.push_back(part.shows_values
                                ? fmt::format("{} is {}, against {}", key, shown(ours, key), shown(theirs, key))
                                : key + " differs");
    }
    // Files are known by their names, which may differ where the rows do not.
    if (differences.empty() ||
        (part.key == std::string_view("files") && here.at("rows") == there.value("rows", json())))
      continue;
    if (differences.size() > kMostDifferences) {
      const std::size_t more = differences.size() - kMostDifferences;
      differences.resize(kMostDifferences);
      differences.push_back(fmt::format("and {} more", more));
    }
    throw UserError(
        fmt::format("unlike rank 0, rank {} was given {}: {}. Give every node the same job, data and model.", rank,
                    part.noun, join(differences, "; ")));
  }
}

}  // namespace shardfit
