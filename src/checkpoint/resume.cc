#include "checkpoint/resume.h"

#include <fmt/core.h>

#include <random>

#include "base/text.h"
#include "checkpoint/checkpoint_folders.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/output_lock.h"
#include "dataset/checksum.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;
using From = ResumeSettings::From;

constexpr const char* kLaunchFile = ".shardfit-launch";

std::string launcher_prefix() { return checksum_of(environment("TORCHELASTIC_RUN_ID").value_or("")) + "-"; }

// Tells a job's folder from the others of add_version. Elsewhere a launch outlasts an edit of the job.
std::string launch_prefix(const Job& job) {
  std::string text;
  for (const auto& [key, value] : job.given) text += fmt::format("\n{}={}", key, value);
  return launcher_prefix() + checksum_of(text) + "-";
}

std::vector<Path> run_folders(const OutputSettings& output) {
  return output.add_version ? version_folders_in(output.dir) : std::vector{output.dir};
}

// The launch on record there, if a restart of this job could take it for its own.
std::string launch_in(const Path& dir, const Job& job) {
  const std::string launch = is_file(dir / kLaunchFile) ? read_file(dir / kLaunchFile, mib(1)) : "";
  return launch.starts_with(job.output.add_version ? launch_prefix(job) : launcher_prefix()) ? launch : "";
}

std::optional<Manifest> manifest_if_whole(const Path& folder) {
  try {
    return read_manifest(folder);
  } catch (const NewerCheckpoint&) {
    throw;
  } catch (const UserError&) {
    return std::nullopt;  // The ranks say what is wrong with it.
  }
}

// That of the last run of shardfit's, or else another trainer's.
std::optional<Path> latest_checkpoint(const Path& dir) {
  std::vector<Path> folders = checkpoints_of_run(dir, latest_run_in(dir));
  if (folders.empty()) folders = checkpoints_in(dir);
  return folders.empty() ? std::nullopt : std::optional(folders.front());
}

// A run's folder stands for its latest checkpoint.
Path named_checkpoint(Path folder) {
  if (std::error_code absent; !fs::is_directory(folder, absent)) {
    const std::vector<Path> others = checkpoints_in(fs::absolute(folder / "..").lexically_normal());
    throw UserError(fmt::format("{}: resume_from_checkpoint names no folder. {}", folder.string(),
                                others.empty() ? "Check the path." : "The latest is " + others[0].string() + "."));
  }
  folder = fs::canonical(folder);
  if (is_own_checkpoint(folder)) return folder;
  return latest_checkpoint(folder).value_or(folder);
}

}  // namespace

void settle_resume(Job& job) {
  ResumeSettings& resume = job.resume;
  if (resume.from == From::kNowhere || resume.automatic) return;
  if (resume.from == From::kFolder) {
    resume.folder = named_checkpoint(resume.folder);
    return;
  }
  if (const std::optional<Path> latest = latest_checkpoint(job.output.dir)) {
    resume.automatic = resume.from == From::kLatestIfAny;
    if (resume.automatic && !is_own_checkpoint(*latest)) {
      throw UserError(fmt::format(
          "{} is another trainer's checkpoint, which shardfit cannot go on from. To start at step 1 from its "
          "weights, name it in resume_from_checkpoint. To start from the model, choose another output_dir, "
          "or set overwrite_output_dir: true, which keeps it.",
          latest->string()));
    }
    resume.from = From::kFolder;
    resume.folder = *latest;
  } else if (resume.from == From::kLatestIfAny) {
    resume.from = From::kNowhere;
  } else {
    throw UserError(
        fmt::format("{}: resume_from_checkpoint is true, but output_dir holds no checkpoint. Name the "
                    "checkpoint's folder, or remove the key to start afresh.",
                    job.output.dir.string()));
  }
}

std::string new_launch(const Job& job) { return fmt::format("{}{:08x}", launch_prefix(job), std::random_device()()); }

void record_launch(const Path& dir, const std::string& launch) { write_file(dir / kLaunchFile, launch); }

void forget_launch(const Path& dir) {
  std::error_code absent;
  fs::remove(dir / kLaunchFile, absent);
}

void forget_earlier_launch(const Job& job) {
  for (const Path& dir : run_folders(job.output)) {
    if (job.output.add_version ? launch_in(dir, job).empty() : !is_file(dir / kLaunchFile)) continue;
    try {
      const OutputLock lock(dir);
      forget_launch(dir);
    } catch (const UserError&) {
      if (!job.output.add_version) throw;  // Otherwise that run goes on, and this one gets a folder of its own.
    }
  }
}

std::string recorded_launch(const Job& job) {
  for (const Path& dir : run_folders(job.output)) {
    if (std::string launch = launch_in(dir, job); !launch.empty()) return launch;
  }
  return {};
}

bool resume_own_run(Job& job, const std::string& launch) {
  OutputSettings& output = job.output;
  for (const Path& dir : launch.empty() ? std::vector<Path>() : run_folders(output)) {
    for (const Path& folder : checkpoints_in(dir)) {
      const std::optional<Manifest> manifest = manifest_if_whole(folder);
      if (!manifest || manifest->launch != launch) continue;
      // A later one can only be its own and damaged, which the ranks will report.
      job.resume = {.from = From::kFolder,
                    .folder = checkpoints_of_run(dir, manifest->provenance.run).front(),
                    .automatic = true};
      output.dir = dir;
      output.add_version = false;
      return true;
    }
  }
  return false;
}

bool stands_for_base(const Path& model_folder, const Fingerprint& saved) {
  const std::optional<Manifest> own = is_own_checkpoint(model_folder) ? manifest_if_whole(model_folder) : std::nullopt;
  return own && own->fingerprint.base == saved.base && own->fingerprint.config == saved.config &&
         own->fingerprint.trained == saved.trained;
}

bool continues_in_place(const Job& job) {
  if (job.resume.from != From::kFolder) return false;
  std::error_code absent;
  for (const Path& folder : checkpoints_in(job.output.dir)) {
    if (fs::equivalent(folder, job.resume.folder, absent)) return true;
  }
  return false;
}

std::vector<Path> resume_candidates(const Path& folder) {
  std::vector<Path> candidates{folder};
  const Path dir = folder.parent_path();
  const std::optional<int64_t> run = run_of(folder);
  for (const Path& other :
       is_own_checkpoint(folder) ? checkpoints_of_run(dir, run ? run : latest_run_in(dir)) : checkpoints_in(dir)) {
    if (step_of_checkpoint(other) < step_of_checkpoint(folder)) candidates.push_back(other);
  }
  return candidates;
}

std::optional<EarlierRun> find_earlier_run(const Job& job) {
  if (job.resume.from != From::kFolder) return std::nullopt;
  for (const Path& folder : resume_candidates(job.resume.folder)) {
    if (!is_own_checkpoint(folder) && holds_result(folder)) break;
    if (std::optional<Manifest> manifest = manifest_if_whole(folder)) return EarlierRun{folder, std::move(*manifest)};
  }
  return std::nullopt;
}

}  // namespace shardfit
