// What a checkpoint says of itself. docs/checkpoints.md gives the format, which later releases must go on reading.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "checkpoint/loss_trend.h"
#include "config/job.h"
#include "shard/placement.h"

namespace shardfit {

constexpr int64_t kCheckpointVersion = 1;
constexpr const char* kStateFolder = "shardfit";  // Within a checkpoint. Another trainer's has none.
constexpr const char* kManifestFile = "shardfit/manifest.json";
constexpr Bytes kMaxManifest = mib(64);

// A checkpoint that is whole, but that only a later release can read.
class NewerCheckpoint : public UserError {
 public:
  using UserError::UserError;
};

struct CheckedFile {
  enum class Role { kWeights, kState, kLog };

  std::string name;  // Stays inside the checkpoint's folder.
  Role role = Role::kWeights;
  Bytes size;
  std::string checksum;
};

using Facts = std::map<std::string, std::string>;

struct RowsFingerprint {
  int64_t examples = 0;
  std::string checksum;  // Of their tokens and labels, in order.
  Facts files;           // By the name of a data file, a checksum of the rows from it. Only to name what has changed.
};

// What must be the same for a run to go on.
struct Fingerprint {
  RowsFingerprint train;
  RowsFingerprint evaluation;
  Facts config;   // The model's config.json.
  Facts trained;  // Each trained tensor's shape, and an adapter's scale.
  Facts base;     // The checksum of each tensor that the run started from.
  Facts inputs;   // The checksums of the files that the rows are made from. May be empty.
};

// How the weights came about.
struct Provenance {
  // Steps that were trained with the same settings.
  struct Stretch {
    int64_t after_step = 0;
    Facts settings;  // job_settings(), each as JSON text. Empty if they are not known.
  };

  int64_t run = 0;                            // See checkpoint/checkpoint_folders.h.
  std::string start;                          // The checkpoint whose weights step 1 began with, if not the model's.
  std::vector<Stretch> stretches{Stretch{}};  // In order. Never empty.
};

struct Scored {
  int64_t step = 0;
  double value = 0;
};

// What the evaluations so far have shown.
struct Standings {
  std::string metric;
  std::optional<Scored> best;
  int64_t evaluations_since_best = 0;
  std::optional<Scored> best_checkpoint;
  std::string best_folder;  // Where that was saved.
};

// All that the loop carries from one step to the next, beside the tensors.
struct LoopState {
  int64_t step = 0;        // Steps done, skipped ones included.
  int64_t data_step = 0;   // The place in the order of steps. Differs from `step` only after ignore_data_skip.
  int64_t updates = 0;     // The place in the learning-rate schedule.
  int64_t adam_steps = 0;  // The updates that the moments have seen. Fewer only after a resume without them.

  double loss_scale = 1;
  int64_t hysteresis = 1;
  int64_t good_steps = 0;
  int64_t failures = 0;

  std::vector<double> plateau_losses;  // What reduce_lr_on_plateau has been shown; its state follows from them.
  Standings standings;
  LossTrend trend;
  int64_t sound_step = 0;  // The last checkpoint after which the loss was steady, if any.
};

struct Manifest {
  std::string launch;  // The same in all checkpoints of one start of a job, its restarts included.
  LoopState state;
  BatchSettings batch;  // With `ranks`. Without the length of the run, which a job may change.
  Placement placement;
  Fingerprint fingerprint;
  std::vector<CheckedFile> files;  // All that resuming reads.
  Provenance provenance;

  bool holds_optimizer() const;
};

// Its second line holds a checksum of all that follows.
std::string manifest_text(const Manifest& manifest);

// These throw UserError. `source` is for its message.
void check_manifest_checksum(std::string_view text, const std::string& source);
Manifest parse_manifest(std::string_view text, const std::string& source);

// Both of the above.
Manifest read_manifest(const Path& checkpoint);

}  // namespace shardfit
