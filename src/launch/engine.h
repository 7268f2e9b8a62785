// The border between the program and the engine, which is a module: one for CPUs and one for CUDA.
//
// Only a process that trains loads one. So `plan` and `preview` start at once, the launcher stays small and may fork,
// a CPU run never maps CUDA, and libtorch_cuda is loaded before the first ATen call, as it must be.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "config/job.h"
#include "dataset/dataset.h"
#include "launch/launcher.h"
#include "plan/plan.h"
#include "weights/weight_index.h"

namespace shardfit {

// What is saved beside the weights: configuration, tokenizer, code. These are made before the run, so that saving needs
// no tokenizer in memory, and wait in open files that have no name.
struct SideFile {
  Path name;  // Within the saved folder.
  std::shared_ptr<const File> content;
};

// A tensor of the model's files that training does not use. Its file is kept open, so that a model which is moved or
// deleted during the run is still saved whole.
struct UnusedTensor {
  StoredEntry entry;
  std::shared_ptr<const File> file;
};

// A job with its inputs read and checked.
struct PreparedJob {
  Job job;
  Path model_folder;
  ModelSpec spec;
  Tuning tuning;
  WeightIndex weights;  // Of the spec's tensors, and of an adapter to start from. Any other adapter starts afresh.
  Dataset dataset;
  std::vector<SideFile> side_files;    // Only rank 0 is sure to have them.
  std::set<std::string> saved_frozen;  // Frozen tensors that are not the base model's, and so go with a saved adapter.
  Path vectors_file;   // If given, nothing is trained: the vectors of dataset.train's rows are written there.
  std::string launch;  // Marks the checkpoints of this start of the job, so that a restart knows them from others.
  std::vector<UnusedTensor> unused;      // Saved beside the weights. Only rank 0 is sure to have them.
  std::optional<WeightIndex> reference;  // Of preference training, unless that is `weights`.

  bool trains() const { return job.trains && vectors_file.empty(); }
};

struct RankRequest {
  const PreparedJob& prepared;
  World world;
  std::function<Plan(const ShareText&)> plan;  // Called once the ranks have met. Gives all the same plan, which fits.
  FailRank fail;
};

// Throws UserError if this build cannot run on the node's GPUs: it has no CUDA, or one too new for the driver or a
// card.
void check_engine_runs(const Hardware& node);

// Loads the module for `kind` and trains this rank's share of the job.
void run_engine(DeviceKind kind, const RankRequest& request);

}  // namespace shardfit

// What each module exports.
extern "C" void shardfit_train_rank(const shardfit::RankRequest& request);
