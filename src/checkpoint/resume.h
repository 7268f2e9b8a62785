// Which checkpoint a job goes on from, and what it takes over from it before there is a plan.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "launch/engine.h"

namespace shardfit {

// Applies the dialect's rule, and leaves job.resume at kNowhere or kFolder. Throws UserError.
void settle_resume(Job& job);

// A launch is one start of a job, with all its restarts. Where no process outlives a restart, a file in the run's
// folder holds its id until the run is done. The id begins with a checksum of the launcher's name for the launch.
std::string new_launch(const Job& job);
void record_launch(const Path& dir, const std::string& launch);
void forget_launch(const Path& dir);
// For a first attempt: if it fails before it is recorded, its restart must not go on with a run that was killed there.
// Throws UserError if that run still holds the folder.
void forget_earlier_launch(const Job& job);
std::string recorded_launch(const Job& job);  // Empty if there is none.

// For a restart. If `launch` has saved a checkpoint, makes the job go on from it in its folder, whatever the job says.
bool resume_own_run(Job& job, const std::string& launch);

// Whether the model is a checkpoint of a run with the same base. It may then serve in place of that base.
bool stands_for_base(const Path& model_folder, const Fingerprint& saved);

// Whether the job resumes a checkpoint of its own output folder. What is there is then this run's.
bool continues_in_place(const Job& job);

// `folder`, then the earlier checkpoints of the same run beside it.
std::vector<Path> resume_candidates(const Path& folder);

// Whether the run takes the checkpoint's place in the data, and so needs its data and its batch.
inline bool keeps_data_position(const ResumeSettings& resume) { return !resume.ignore_data_skip; }
// Whether it takes the weights alone, and starts at step 1.
inline bool takes_weights_only(const ResumeSettings& resume) { return resume.only_model && resume.ignore_data_skip; }

// What a job will probably resume: only the ranks verify its files. Empty if there is none, or it is another trainer's.
struct EarlierRun {
  Path folder;
  Manifest manifest;
};
std::optional<EarlierRun> find_earlier_run(const Job& job);

}  // namespace shardfit
