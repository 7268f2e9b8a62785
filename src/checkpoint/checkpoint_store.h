// How the ranks save and choose checkpoints together. It knows files, and nothing of tensors in memory.
// A method is a collective unless it says otherwise. Rank 0 speaks, and alone makes, renames and removes folders.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/checkpoint_folders.h"
#include "checkpoint/manifest.h"
#include "launch/engine.h"

namespace shardfit {

// A checkpoint whose files have been verified.
struct ResumePoint {
  Path folder;
  std::optional<Manifest> manifest;  // Empty: another trainer's.
  WeightIndex weights;               // See checkpoint/saved_weights.h.
};

class CheckpointStore {
 public:
  // What goes into a checkpoint. Each is given the folder, and throws RunError.
  struct Contents {
    std::function<void(const Path&)> model;         // A collective.
    std::function<CheckedFile(const Path&)> state;  // This rank's part. It must not wait for another rank.
    std::function<void(const Path&)> log;           // Rank 0's.
    std::function<std::vector<std::string>(const Path&)> others;  // Rank 0's too. Returns their names.
  };

  // Checks that all ranks see the output folder, if they need to. `prepared` and `plan` outlive the object.
  CheckpointStore(const PreparedJob& prepared, const Plan& plan, int rank, ShareText share);

  // The job's checkpoint, or the latest whole one before it. Empty if the job resumes none.
  // Throws UserError if all are damaged, or if it is not this job's to go on from.
  std::optional<ResumePoint> find_resume_point();

  // Once, after that. The run will save at least `saves` checkpoints. Throws DoesNotFit if they and the result cannot
  // fit the disk.
  void make_room(int64_t saves);

  // Returns the folder, once it is safe and the oldest are pruned. Throws RunError, and then leaves nothing of it.
  // The first one takes the place of an earlier run's, unless it is only there because the run is `cut_short`.
  Path save(const LoopState& state, const Contents& contents, bool cut_short = false);

  // These three are no collectives.
  void prune(const LoopState& state) const;
  void result_is_saved();                     // Nothing of an earlier run is needed any more.
  Provenance provenance(int64_t step) const;  // Of the weights after that step. Whole on rank 0 only.

  // The trained tensors of one of this run's checkpoints. Throws UserError if they are damaged.
  WeightIndex verified_weights(const Path& folder);

 private:
  void check_folder_is_shared();
  void verify(const Path& folder, const std::vector<CheckedFile>& files);
  void agree(const std::function<void()>& check);
  ResumePoint open(const Path& folder);
  void accept(ResumePoint& point);
  void read_base();
  void write(const LoopState& state, const Contents& contents);

  const PreparedJob& prepared_;
  const OutputSettings& output_;
  const Plan& plan_;
  const int rank_;
  const int ranks_;
  const ShareText share_;
  bool saves_state_;
  Fingerprint fingerprint_;  // Whole on rank 0 only.
  bool base_read_ = false;
  Path latest_;  // The checkpoint that the run could be resumed from.
  int64_t latest_step_ = 0;
  Provenance provenance_;
  bool continues_run_ = false;  // That of the checkpoints in the output folder.
  EarlierCheckpoints earlier_;  // Rank 0's.
};

}  // namespace shardfit
