// From a command line to a Job.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "config/job.h"

namespace shardfit {

// What the job is read for. Planning and previewing need no output folder.
enum class Purpose { kTrain, kPlan, kPreview };

// Gives the number of ranks on all nodes, which DeepSpeed's train_batch_size depends on.
using RankCounter = std::function<int(const ResourceSettings&)>;

// Whose keys and defaults a job has: those of `llamafactory-cli train`, `swift sft`, `swift pt` or `swift rlhf`.
enum class Dialect { kLlamaFactory, kSwift, kSwiftPretrain, kSwiftRlhf };

// `arguments` is [JOB.yaml] [key=value | --key value ...]. Throws one UserError that lists every problem found.
Job load_job(const std::vector<std::string>& arguments, Purpose purpose, const RankCounter& count_ranks,
             Dialect dialect = Dialect::kLlamaFactory);

// Every key with its default and meaning, for --help.
std::string describe_keys(Dialect dialect = Dialect::kLlamaFactory);

// A line for each key that was given: its value, and where it came from.
std::string describe_origins(const Job& job);

// Adapters to merge into a model.
struct ExportJob {
  ModelSettings model;  // With an empty name: the model that the first adapter names.
  std::vector<Path> adapters;
  Path dir;
  bool overwrite = false;
  std::optional<DType> dtype;  // Empty: as stored.
  Bytes shard_size{5'000'000'000};
  std::string gguf;  // The type of a GGUF file to write too, or empty.
  UploadSettings upload;
  DataSettings data;        // Only the template and the added tokens.
  std::vector<Path> files;  // That the settings were read from.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
};

// Takes the keys of `llamafactory-cli export` and those of `swift export`, in a file or as flags.
ExportJob load_export_job(const std::vector<std::string>& arguments);

std::string describe_export_keys();

}  // namespace shardfit
