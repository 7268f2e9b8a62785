#include "train/agreement.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/job_settings.h"
#include "dataset/checksum.h"

namespace shardfit {
namespace {

using nlohmann::json;

constexpr Bytes kSampled{4096};  // Of each weight. Enough to tell a model from its tuned descendant.
constexpr std::size_t kMostDifferences = 3;

template <class Value>
json or_null(const std::optional<Value>& value) {
  return value ? json(*value) : json();
}

json cadence(const Cadence& cadence) {
  if (cadence.unit == Cadence::Unit::kSteps) return cadence.steps;
  return cadence.unit == Cadence::Unit::kEpoch ? "epoch" : "never";
}

// What a checkpoint records of a step, and all else that ranks must do alike. By the names that a user would look for.
json settings_of(const PreparedJob& prepared) {
  const Job& job = prepared.job;
  const LossScaleSettings& scale = job.loss_scale;
  const OutputSettings& output = job.output;
  json settings = update_settings(job);
  settings.update(length_settings(job));
  settings.erase("adapter_name_or_path");  // Each node may keep it under another name.
  settings["do_train"] = job.trains && prepared.vectors_file.empty();
  settings["do_predict"] = job.predicts;
  settings["the precision"] = name_of(job.compute);
  settings["per_device_train_batch_size"] = job.batch.rows_per_rank;
  settings["gradient_accumulation_steps"] = job.batch.accumulation;
  settings["dataloader_drop_last"] = job.batch.drop_last;
  settings["the dropping of uneven rows"] = job.batch.drop_uneven;
  settings["the seed of the rows' order"] = job.batch.shuffle ? json(job.batch.shuffle_seed) : json();
  settings["the fp16 block"] = json::array(
      {scale.fixed, scale.initial_power, scale.window, scale.hysteresis, scale.consecutive_hysteresis, scale.minimum});
  settings["lora_dropout"] = prepared.tuning.dropout;
  settings["loraplus_lr_ratio"] = prepared.tuning.b_rate;
  settings["the ZeRO stage"] = or_null(job.zero.stage);
  settings["zero_hpz_partition_size or mics_shard_size"] = job.zero.shard_ranks;
  settings["offload_optimizer"] = json::array({name_of(job.zero.optimizer_tier), job.zero.optimizer_ratio});
  settings["offload_param"] = name_of(job.zero.parameter_tier);
  settings["grad_accum_dtype"] = job.zero.gradient_dtype ? json(name_of(*job.zero.gradient_dtype)) : json();
  settings["--placement"] = job.resources.exact_placement ? "exact" : "auto";
  settings["--silence-timeout"] = job.resources.silence_seconds;
  settings["gradient_checkpointing"] = job.resources.recompute;
  settings["eval_steps"] = cadence(output.evaluate);
  settings["do_eval"] = output.evaluate_at_end;
  settings["save_steps"] = cadence(output.save);
  settings["save_only_model"] = output.save_only_model;
  settings["load_best_model_at_end"] = output.load_best_at_end;
  settings["metric_for_best_model"] = output.best_metric;
  settings["greater_is_better"] = output.greater_is_better;
  settings["the patience of early stopping"] = output.early_stopping_patience;
  settings["resume_only_model"] = job.resume.only_model;
  settings["ignore_data_skip"] = job.resume.ignore_data_skip;
  return settings;
}

json weights_of(const PreparedJob& prepared) {
  json samples = json::object();
  for (const auto& [name, stored] : prepared.weights) {
    const Bytes size = size_of(stored.dtype) * stored.elements;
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
