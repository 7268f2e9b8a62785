// What a job will hold in each tier, and why.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arch/tuning.h"
#include "config/job.h"
#include "dataset/examples.h"
#include "plan/buffers.h"

namespace shardfit {

struct Dataset;

// The sizes of a job's rows.
struct Workload {
  std::vector<RowSize> train;
  std::vector<RowSize> evaluation;
  Bytes data;            // What the tokenised rows take in each process.
  bool assumed = false;  // Nothing was tokenised: every row is taken to be as long as cutoff_len allows.
  Examples train_examples;
  Examples evaluation_examples;
  Bytes decoding = {};  // What each rank takes to decode images.

  bool has_images() const;
};

Workload workload_of(const Dataset& data);
Workload assumed_workload(int64_t train_rows, int64_t evaluation_rows, int64_t cutoff_len);

// Fills each row with images of that many tokens.
Workload assume_images(Workload workload, const ImageFormat& format, int64_t image_tokens);

struct RankPlan {
  RankPlacement placement;
  std::vector<Buffer> buffers;
  Bytes device;  // Peaks, reserves included.
  Bytes host;
  Bytes disk;
};

// What the time model expects of a mean step, on the slowest rank.
struct StepEstimate {
  double seconds = 0;
  double arithmetic_seconds = 0;  // For how long each is busy. They overlap in part.
  double collective_seconds = 0;
  double collective_bytes = 0;  // Sent by one rank, which receives as many.
  double copied_bytes = 0;      // Between device and host, both ways together.
  double disk_bytes = 0;        // Read and written.
  double tokens = 0;
};

// A setting that changes what is learned, with the plan that the job would have under it.
struct Saving {
  std::string name;   // "QLoRA"
  std::string flags;  // Ready to paste.
  double step_seconds = 0;
  double offloaded_fraction = 0;
};

struct Plan {
  bool fits = false;  // If not, the rest describes the placement that comes nearest.
  Hardware hardware;  // As given, except that a pooled node's RAM may be divided anew.
  Placement placement;
  std::vector<RankPlan> ranks;
  int64_t longest_row = 0;  // Tokens, evaluation rows included.
  int64_t layers = 0;       // That have a backward.
  int64_t parameters = 0;
  int64_t trainable_parameters = 0;
  Bytes host;                     // Of the fullest node, the launcher included.
  Bytes offload_disk;             // Of the fullest node.
  Bytes output_disk;              // The model and the checkpoints that exist at one time.
  Bytes checkpoint_disk;          // One checkpoint.
  double offloaded_fraction = 0;  // Of the bytes of weights, gradients and moments.

  int64_t sweeps = 0;                          // The most in any step that was sampled.
  double step_seconds = 0;                     // An estimate.
  StepEstimate estimate;                       // What it is made of.
  int64_t step_samples = 1;                    // On all ranks together.
  double step_tokens = 0;                      // Their mean.
  std::optional<int64_t> total_steps;          // Empty if neither the data nor max_steps is known.
  double reference_seconds = 0;                // Before step 1, in preference training.
  std::optional<double> literal_step_seconds;  // The same for what the job's files say to the letter.
  bool literal_fits = false;
  std::optional<double> seconds_with_least_offload;  // Only if state is offloaded for speed.

  std::vector<std::string> reasons;  // What was chosen and why, in plain words.
  std::vector<std::string> warnings;
  std::vector<std::string> shortfalls;    // If it does not fit: one for each tier that is too small.
  std::vector<std::string> alternatives;  // If it does not fit: the nearest settings that do, ready to paste.
  std::vector<Saving> savings;            // See run/savings.h. Their flags are among the alternatives.

  double tokens_per_second() const { return step_tokens / step_seconds; }
  std::optional<double> run_seconds() const {  // Without evaluating and saving.
    return total_steps ? std::optional(reference_seconds + step_seconds * static_cast<double>(*total_steps))
                       : std::nullopt;
  }
};

// The FLOP per second of all ranks together, in the plan's compute type, that a run's "share of peak" is a share of.
double peak_flops(const Plan& plan);

// False if that rate is only assumed for some rank: it is neither a card's published one, nor measured by `doctor`.
bool peak_is_known(const Plan& plan);

// Deterministic, so every rank can make the same plan for itself.
// `earlier` is a checkpoint's placement. Its stage, shard groups, gradient type and limits fix the order of the
// arithmetic, and are kept if they still suit the job and the memory.
Plan make_plan(const Job& job, const ModelSpec& spec, const Workload& workload, const Hardware& hardware,
               const Tuning& tuning = {}, const std::optional<Placement>& earlier = {});

}  // namespace shardfit
