// A training job as a plain value. Nothing after config/ knows which dialect it came in.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"
#include "base/format.h"
#include "base/secret.h"
#include "config/data_rules.h"
#include "config/images.h"
#include "config/preference.h"
#include "config/task.h"

namespace shardfit {

// Where a model's id is looked up. Unstated: in ModelScope's cache, then at Hugging Face.
enum class Hub { kUnstated, kHuggingFace, kModelScope };

// A job's own scaling of the rotary position embedding. tuning/rope_scaling.h fits it to the model.
struct RopeScaling {
  std::string parameters;  // A JSON object, as in config.json. Empty: the model's own scaling stays.
  int64_t positions = 0;   // Without a factor among the parameters, the length that it is to reach.
};

struct ModelSettings {
  std::string name_or_path;
  std::string revision = "main";
  Path cache_dir;  // Empty: the standard Hugging Face cache.
  Hub hub = Hub::kUnstated;

  // Empty: the hub's own library finds one.
  Secret hugging_face_token;
  Secret modelscope_token;

  RopeScaling rope_scaling;
};

// What becomes of a row that is longer than cutoff_len.
enum class Overlong { kCutEachTurn, kDrop, kKeepStart, kKeepEnd, kSplit };

enum class Mixing { kConcatenate, kInterleaveUnder, kInterleaveOver, kInterleaveOnce };

// A chat template that the job file describes. In the first three, {x} stands for the message.
struct CustomTemplate {
  std::string system;
  std::string user;
  std::string assistant;
  std::string prefix;
  std::string stop;  // The token that ends an answer. Empty: the tokenizer's eos.
};

// How data sets are downloaded.
struct HubAccess {
  Hub preferred = Hub::kHuggingFace;
  Path cache_dir;
  Secret hugging_face_token;
  Secret modelscope_token;
};

struct DataSettings {
  Task task = Task::kChat;
  DataRules rules = DataRules::kLlamaFactory;
  Path dir = "data";                  // Holds dataset_info.json.
  std::vector<std::string> datasets;  // As given: see rows/data_name.h.
  std::vector<std::string> evaluation_datasets;
  std::vector<std::string> registries;  // ms-swift's custom_dataset_info: files, or the JSON itself.
  HubAccess hub;
  Path saved_tokens;             // LLaMA-Factory's tokenized_path.
  int64_t streamed_samples = 0;  // If positive, reading stops once there are as many to train on.
  bool only_evaluated = false;   // For messages: `datasets` are evaluation data.
  // For ms-swift's self-cognition data: one name, or the Chinese and the English one.
  std::vector<std::string> model_names;
  std::vector<std::string> model_authors;
  std::map<std::string, std::string> renamed_columns;  // Old name to new.
  Mixing mixing = Mixing::kConcatenate;
  std::vector<double> interleave_probabilities;
  std::optional<int64_t> max_samples;  // The first n rows of each data set.
  double val_size = 0;                 // Below 1 a share of the rows, otherwise a count.
  int64_t split_seed = 42;             // Also of sampling and mixing.
  bool shuffle_on_load = false;        // ms-swift's dataset_shuffle.
  bool strict = false;                 // A bad row is an error, not a warning.
  // The share of the rows that may be lost. Empty: a tenth as unreadable, and half for any reason.
  std::optional<double> max_dropped_rows;
  ImageSettings images;

  std::string template_name;  // Empty: the custom one, or else the model's own.
  std::optional<CustomTemplate> custom_template;
  std::string agent_template;  // The format of tools and their calls, as written. Empty: the template's own.
  bool use_chat_template = true;
  std::optional<std::string> default_system;
  bool enable_thinking = true;
  bool train_on_prompt = false;
  bool mask_history = false;
  std::optional<bool> preserve_thinking;  // Whether earlier answers keep their thoughts. Empty: see earlier_answers().
  bool adds_empty_thoughts = true;        // ms-swift's add_non_thinking_prefix.
  bool hides_empty_thoughts = true;       // Its hybrid templates imply +ignore_empty_think.
  bool learn_empty_thoughts = true;       // Off with ms-swift's loss_scale +ignore_empty_think.
  std::vector<std::string> weight_rules;  // The other parts of that key: names in templates/token_weights.cc.
  // A rated sample's KL row has the answer of the sample before it, going round within blocks of this many.
  int64_t mismatch_block = 1000;

  std::string prompt_name;  // Of an embedding model's prompts. Empty: its default one.
  std::string text_prompt;  // Put before each text of an embedding model. From the model's files, not from a key.

  int64_t cutoff_len = 2048;  // As written, before packing lowers it. 0: the model's own limit.
  Overlong overlong = Overlong::kCutEachTurn;
  bool packing = false;
  bool packing_written = false;  // The job says so itself; LLaMA-Factory then lowers cutoff_len by 1.
  bool neat_packing = false;
  int64_t packing_length = 0;  // 0: cutoff_len.

  std::vector<std::string> added_tokens;
  std::vector<std::string> added_special_tokens;
  bool overwrite_cache = false;
  bool as_questions = false;  // For predictions: a row is the prompt as the model is asked in use, and then its answer.

  const TaskTraits& traits() const { return traits_of(task); }
};

enum class Method { kFull, kFreeze, kLora };

// Which weights are trained. Module names are as PEFT matches them: the whole name, or its end after a dot.
struct TuningSettings {
  Method method = Method::kFull;

  int64_t lora_rank = 8;
  double lora_alpha = 16;
  double lora_dropout = 0;
  bool rank_stabilized = false;              // rsLoRA: the scale is alpha / sqrt(rank).
  double lora_b_rate = 1;                    // LoRA+: multiplies the learning rate of each B.
  std::vector<std::string> lora_targets;     // Empty: every linear layer but the head.
  std::string lora_target_regex;             // If given, wins over the list.
  std::vector<std::string> lora_parameters;  // Further targets, by the names of parameters: experts and routers.
  std::vector<std::string> trained_whole;    // Modules, beside the adapters or the unfrozen layers.
  std::vector<Path> adapters;                // To start from.
  bool create_new_adapter = false;
  std::vector<Path> merged_adapters;  // Into the base, first. Taken off `adapters` once the job is prepared.
  Format base_format = {};            // In which the frozen matrices are to be held. For int8, without its block.

  // LLaMA-Factory's freeze tuning.
  int64_t trained_layers = 2;                // The last n; if negative, the first.
  std::vector<std::string> trained_modules;  // Of those layers. Empty: all.

  // ms-swift's freezing within full tuning. Prefixes of tensor names.
  std::vector<std::string> frozen_prefixes;
  double frozen_ratio = 0;
  std::vector<std::string> trained_prefixes;  // These win.
  std::string frozen_regex;                   // Found anywhere in a name.
  std::string trained_regex;

  std::optional<double> router_loss;  // The weight of the routers' auxiliary loss. Empty: as config.json says.

  // The parts of a model that reads images.
  bool freeze_tower = true;
  bool freeze_merger = true;
  bool freeze_language = false;
  bool deepstack_is_merger = false;  // Otherwise DeepStack's mergers count as the tower.
  std::optional<double> tower_lr;    // Peak rates. Empty: the job's.
  std::optional<double> merger_lr;
};

enum class EmbeddingLoss { kInfoNce, kCosineSimilarity, kContrastive, kOnlineContrastive };

struct EmbeddingSettings {
  EmbeddingLoss loss = EmbeddingLoss::kInfoNce;
  double temperature = 0.1;
  bool use_batch = true;    // Other rows' texts are negatives too:
  bool whole_step = false;  // those of the whole step, not only of one micro-batch on all ranks.
  std::optional<int64_t> hard_negatives;
  bool mask_fake_negatives = false;
  double fake_negative_margin = 0.1;
  bool include_qq = false;
  bool include_dd = false;
  std::map<int64_t, double> mrl_dims;  // The weight of the loss on each prefix of the vector. Empty: the whole vector.

  // For `embed`, from the model's files.
  bool unit_vectors = true;  // Vectors are scaled to length 1.
  int64_t vector_width = 0;  // This many leading values are kept. 0: all.

  bool takes_negatives() const { return loss == EmbeddingLoss::kInfoNce; }  // Otherwise pairs, each with a label.
};

// The batch whose samples group_by_length makes alike: ms-swift's is a micro-batch on all ranks, and the Trainer's is
// one rank's part of a step.
enum class LengthGrouping { kNone, kMicroBatch, kRankStep };

// Which rows make up each step. These set the maths only, never the memory.
struct BatchSettings {
  int64_t rows_per_rank = 8;  // Of one micro-batch.
  int64_t accumulation = 1;
  double epochs = 3;
  int64_t max_steps = 0;  // If positive, wins over epochs.
  bool drop_last = false;
  bool drop_uneven = false;  // ms-swift leaves out each epoch's last rows that do not divide among the ranks.
  bool shuffle = true;
  int64_t shuffle_seed = 42;
  LengthGrouping grouping = LengthGrouping::kNone;
  int ranks = 0;  // If positive, the batch is that of this many ranks, however many there are: a resumed run keeps it.

  int batch_ranks(int actual) const { return ranks > 0 ? ranks : actual; }
  int64_t samples_in(int64_t steps, int actual_ranks) const {  // At most 10^15.
    const double all = static_cast<double>(rows_per_rank * accumulation) * batch_ranks(actual_ranks) * steps;
    return static_cast<int64_t>(all < 1e15 ? all : 1e15);
  }
};

struct OptimizerSettings {
  double learning_rate = 5e-5;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  bool decay_everything = false;  // A DeepSpeed optimizer block also decays norms and biases.
  double max_grad_norm = 1;       // 0: no clipping.
  bool narrow_moments = false;    // 8-bit AdamW.
};

// DeepSpeed's scale on the loss of an fp16 job.
struct LossScaleSettings {
  double fixed = 0;  // 0: dynamic.
  int64_t initial_power = 16;
  int64_t window = 1000;  // Good steps after which the scale doubles.
  int64_t hysteresis = 2;
  bool consecutive_hysteresis = false;
  double minimum = 1;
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
  // State is sharded over groups of this many ranks, and replicated across the groups. 0: the planner chooses.
  int shard_ranks = 0;  // zero_hpz_partition_size or mics_shard_size.
};

struct ResourceSettings {
  std::optional<int> nproc;
  bool one_rank_by_default = false;  // ms-swift's rule: without nproc or NPROC_PER_NODE one rank, not one for each GPU.
  std::optional<DeviceKind> device;
  std::vector<Bytes> device_memory;  // Empty, one for all ranks, or one for each local rank.
  std::optional<Bytes> host_memory;  // Of one node.
  Path offload_dir;                  // --offload-dir, else nvme_path. Empty: the disk is not used.
  bool exact_placement = false;
  bool recompute = true;  // What the file says. Binding only for an exact placement.
  int64_t timeout_seconds = 1800;
  int64_t silence_seconds = 60;  // A rank that gives no sign of life for this long is taken for dead.
  int max_restarts = 0;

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

// An experiment tracker.
struct TrackerSettings {
  std::string name;                            // wandb, swanlab or mlflow.
  std::map<std::string, std::string> options;  // For its client's init().
  Secret api_key;
};

// Where on Hugging Face the result goes.
struct UploadSettings {
  std::string repository;  // Empty: nowhere.
  std::string revision = "main";
  bool is_private = true;
};

struct OutputSettings {
  Path dir;
  bool overwrite = false;
  Cadence log{Cadence::Unit::kSteps, 500};
  bool log_first_step = false;
  std::string row_accuracy;  // A metric to log beside token_acc: seq_acc or accuracy. May be empty.
  Cadence evaluate;
  bool evaluate_at_start = false;
  double evaluation_delay = 0;  // In the unit of `evaluate`.
  bool evaluate_at_end = false;
  Cadence save{Cadence::Unit::kSteps, 500};
  int64_t save_total_limit = 0;  // 0: keep all.
  bool save_only_model = false;
  bool save_best = false;  // Whenever an evaluation is the best so far.

  bool load_best_at_end = false;
  std::string best_metric;  // Its name in the log without "eval_". Empty: no best checkpoint is tracked.
  bool greater_is_better = false;
  int64_t early_stopping_patience = 0;  // Evaluations in a row without a better metric. 0: never stop.
  int64_t most_epochs = 0;              // If positive, the run stops after as many, whatever its schedule.

  std::string run_name;
  bool plot_loss = false;
  bool tensorboard = false;
  Path logging_dir;  // For event files. Empty: runs/ in the run's folder.
  Path trace_file;   // Empty: no trace.
  std::vector<TrackerSettings> trackers;
  UploadSettings upload;

  // ms-swift's layout: args.json and logging.jsonl are written too, and the result is the last checkpoint.
  bool result_in_checkpoint = false;
  bool add_version = false;    // The run gets a new folder v<k>-<time> inside `dir`.
  std::string arguments_json;  // For args.json: the resolved keys, as the text of one JSON object.
};

struct ResumeSettings {
  enum class From {
    kNowhere,
    kLatestIfAny,  // LLaMA-Factory's rule for an output folder that may not be overwritten.
    kLatest,       // Of the output folder, which must have one.
    kFolder
  };
  From from = From::kNowhere;
  Path folder;
  bool only_model = false;  // ms-swift's resume_only_model.
  bool ignore_data_skip = false;
  bool automatic = false;  // No key asked for this checkpoint, so it must be the same job's.
};

// What is not given comes from the dialect's defaults, or from the model's generation_config.json.
struct GenerationSettings {
  std::optional<bool> sample;
  std::optional<double> temperature;  // 0: greedy.
  std::optional<double> top_p;
  std::optional<int64_t> top_k;
  std::optional<double> repetition_penalty;
  std::optional<int64_t> max_new_tokens;
  bool skip_special_tokens = true;
};

struct Job {
  bool trains = true;           // Off only where the job predicts or evaluates.
  bool evaluates_only = false;  // The loss of the evaluation rows, into eval_results.json.
  bool predicts = false;        // Answers the evaluation rows, into generated_predictions.jsonl.
  ModelSettings model;
  DataSettings data;
  TuningSettings tuning;
  EmbeddingSettings embedding;
  PreferenceSettings preference;
  BatchSettings batch;
  OptimizerSettings optimizer;
  LossScaleSettings loss_scale;
  ScheduleSettings schedule;
  ZeroSettings zero;
  ResourceSettings resources;
  OutputSettings output;
  ResumeSettings resume;
  GenerationSettings generation;
  DType compute = DType::kFloat32;
  bool compute_from_model = false;  // The job names no precision: bf16 for a bf16 model, otherwise fp32.
  int64_t seed = 42;

  std::map<std::string, std::string> origins;  // For each key that was given, where: "job.yaml:7", "the command line".
  std::map<std::string, std::string> given;    // For the same keys, the value as a message would quote it.
  std::vector<Path> files;                     // That the settings were read from.
  std::vector<std::string> notes;              // Such as the keys that have no effect.
  std::vector<std::string> warnings;

  // How many samples, on all ranks together, are judged against each other in one loss. 0: each is judged alone.
  int64_t samples_per_loss(int ranks) const {
    if (data.task != Task::kEmbedding) return 0;
    return batch.rows_per_rank * batch.batch_ranks(ranks) * (embedding.whole_step ? batch.accumulation : 1);
  }
};

}  // namespace shardfit
