// A training job as a plain value. Nothing after config/ knows which dialect it came in.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"

namespace shardfit {

struct ModelSettings {
  std::string name_or_path;
  std::string revision = "main";
  Path cache_dir;  // Empty: the standard Hugging Face cache.
};

struct DataSettings {
  Path dir = "data";  // Holds dataset_info.json.
  std::vector<std::string> datasets;
  std::string template_name;  // Empty if the job names none.
  std::optional<std::string> default_system;
  int64_t cutoff_len = 2048;
  std::optional<int64_t> max_samples;  // The first n rows of each data set.
  double val_size = 0;                 // Below 1 a share of the rows, otherwise a count.
  int64_t split_seed = 42;
};

// Which rows make up each step. These set the maths only, never the memory.
struct BatchSettings {
  int64_t rows_per_rank = 8;  // Of one micro-batch.
  int64_t accumulation = 1;
  double epochs = 3;
  int64_t max_steps = 0;  // If positive, wins over epochs.
  bool drop_last = false;
  int64_t shuffle_seed = 42;
};

struct OptimizerSettings {
  double learning_rate = 5e-5;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  bool decay_everything = false;  // A DeepSpeed optimizer block also decays norms and biases.
  double max_grad_norm = 1;       // 0: no clipping.
};

struct ScheduleSettings {
  std::string type = "linear";  // The Trainer's lr_scheduler_type, or DeepSpeed's WarmupLR and its relatives.
  int64_t warmup_steps = 0;     // If positive, wins over the ratio.
  double warmup_ratio = 0;
  std::map<std::string, double> numbers;  // lr_scheduler_kwargs, or DeepSpeed's params other than "auto" ones.
  std::map<std::string, std::string> words;
};

// What a DeepSpeed file says of sharding and offload. Offload is permission, unless the placement is exact.
struct ZeroSettings {
  std::optional<int> stage;  // Empty without a DeepSpeed file: the planner chooses.
  Tier optimizer_tier = Tier::kDevice;
  double optimizer_ratio = 1;  // The share of the optimizer state that goes to optimizer_tier.
  Tier parameter_tier = Tier::kDevice;
  std::optional<DType> gradient_dtype;  // data_types.grad_accum_dtype.
};

struct ResourceSettings {
  std::optional<int> nproc;
  std::optional<DeviceKind> device;
  std::vector<Bytes> device_memory;  // Empty, one for all ranks, or one for each local rank.
  std::optional<Bytes> host_memory;  // Of one node.
  Path offload_dir;                  // --offload-dir, else nvme_path. Empty: the disk is not used.
  bool exact_placement = false;
  bool recompute = true;  // What the file says. Binding only for an exact placement.
  int64_t timeout_seconds = 1800;

  // Described hardware, for `plan` only.
  std::string gpus;
  int nodes = 1;
};

// When something recurs.
struct Cadence {
  enum class Unit { kNever, kSteps, kEpoch };
  Unit unit = Unit::kNever;
  double steps = 500;  // Below 1: that share of all steps, rounded up.
};

struct OutputSettings {
  Path dir;
  bool overwrite = false;
  Cadence log{Cadence::Unit::kSteps, 500};
  bool log_first_step = false;
  Cadence evaluate;
  bool evaluate_at_end = false;
  Cadence save{Cadence::Unit::kSteps, 500};
  int64_t save_total_limit = 0;  // 0: keep all.
  bool save_only_model = false;
};

struct Job {
  ModelSettings model;
  DataSettings data;
  BatchSettings batch;
  OptimizerSettings optimizer;
  ScheduleSettings schedule;
  ZeroSettings zero;
  ResourceSettings resources;
  OutputSettings output;
  DType compute = DType::kFloat32;
  int64_t seed = 42;

  std::map<std::string, std::string> origins;  // For each key that was given, where: "job.yaml:7", "the command line".
  std::vector<std::string> notes;              // Such as the keys that have no effect.
  std::vector<std::string> warnings;
};

}  // namespace shardfit
