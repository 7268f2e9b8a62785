#include "output/resume.h"

#include <fmt/core.h>

#include <random>
#include <tuple>

#include "base/text.h"
#include "data/checksum.h"
#include "output/checkpoint_folders.h"
#include "output/fingerprint.h"
#include "output/output_folder.h"
#include "output/output_lock.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;
using From = ResumeSettings::From;

constexpr const char* kLaunchFile = ".shardfit-launch";

std::string launch_prefix(const Job& job) {
  std::string text = environment("TORCHELASTIC_RUN_ID").value_or("");
  for (const auto& [key, value] : job.given) text += fmt::format("\n{}={}", key, value);
  return checksum_of(text) + "-";
}

std::vector<Path> run_folders(const OutputSettings& output) {
  return output.add_version ? version_folders_in(output.dir) : std::vector{output.dir};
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

// A run's folder stands for its latest checkpoint.
Path named_checkpoint(Path folder) {
  if (std::error_code absent; !fs::is_directory(folder, absent)) {
    const std::vector<Path> others = checkpoints_in(fs::absolute(folder / "..").lexically_normal());
    throw UserError(fmt::format("{}: resume_from_checkpoint names no folder. {}", folder.string(),
                                others.empty() ? "Check the path." : "The latest is " + others[0].string() + "."));
  }
  folder = fs::canonical(folder);
  if (is_own_checkpoint(folder)) return folder;
  const std::vector<Path> inside = checkpoints_in(folder);
  return inside.empty() ? folder : inside.front();
}

auto order_of(const BatchSettings& batch) { return std::tuple(batch.shuffle, batch.shuffle_seed, batch.drop_last); }

std::string size_text(const BatchSettings& batch, int ranks) {
  return fmt::format("{} a step ({} x {} x {})", counted(batch.rows_per_rank * batch.accumulation * ranks, "row"),
                     batch.rows_per_rank, batch.accumulation, counted(ranks, "rank"));
}

}  // namespace

void settle_resume(Job& job) {
  ResumeSettings& resume = job.resume;
  if (resume.from == From::kNowhere) return;
  if (resume.from == From::kFolder) {
    resume.folder = named_checkpoint(resume.folder);
    return;
  }
  const std::vector<Path> folders = checkpoints_in(job.output.dir);
  if (!folders.empty()) {
    resume.from = From::kFolder;
    resume.folder = folders.front();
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

void forget_earlier_launch(const OutputSettings& output) {
  if (output.add_version || !is_file(output.dir / kLaunchFile)) return;
  const OutputLock lock(output.dir);
  forget_launch(output.dir);
}

std::string recorded_launch(const Job& job) {
  for (const Path& dir : run_folders(job.output)) {
    if (!is_file(dir / kLaunchFile)) continue;
    std::string launch = read_file(dir / kLaunchFile, mib(1));
    if (!job.output.add_version || launch.starts_with(launch_prefix(job))) return launch;
  }
  return {};
}

bool resume_own_run(Job& job, const std::string& launch) {
  OutputSettings& output = job.output;
  for (const Path& dir : launch.empty() ? std::vector<Path>() : run_folders(output)) {
    const std::vector<Path> folders = checkpoints_in(dir);
    for (const Path& folder : folders) {
      const std::optional<Manifest> manifest = manifest_if_whole(folder);
      if (!manifest || manifest->launch != launch) continue;
      job.resume = {.from = From::kFolder, .folder = folders.front()};  // Its first save set all later ones aside.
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
  bool own_seen = is_own_checkpoint(folder);
  for (const Path& other : checkpoints_in(folder.parent_path())) {
    if (step_of_checkpoint(other) >= step_of_checkpoint(folder)) continue;
    // A run of ours does not fall back to the start that another trainer gave it.
    if (is_own_checkpoint(other) || !own_seen) candidates.push_back(other);
    own_seen |= is_own_checkpoint(other);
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

bool same_batch(const BatchSettings& saved, const BatchSettings& now, int ranks) {
  return saved.rows_per_rank * saved.ranks == now.rows_per_rank * now.batch_ranks(ranks) &&
         saved.accumulation == now.accumulation && order_of(saved) == order_of(now);
}

void keep_batch(Job& job, const BatchSettings& saved, int ranks) {
  BatchSettings& batch = job.batch;
  if (saved.rows_per_rank * saved.accumulation * saved.ranks != batch.rows_per_rank * batch.accumulation * ranks) {
    (saved.ranks == ranks ? job.warnings : job.notes)
        .push_back(fmt::format("the run keeps its checkpoint's {}, where the job alone would make {}. To take the "
                               "job's, set ignore_data_skip: true.",
                               size_text(saved, saved.ranks), size_text(batch, ranks)));
  }
  if (order_of(saved) != order_of(batch)) {
    job.warnings.emplace_back(
        "the run keeps its checkpoint's order of rows, although the job's seed, shuffling or dataloader_drop_last "
        "differs. To take the job's, set ignore_data_skip: true.");
  }
  BatchSettings kept = saved;
  kept.epochs = batch.epochs;
  kept.max_steps = batch.max_steps;
  batch = kept;
}

void check_resumable(const PreparedJob& prepared, const Fingerprint& now, const EarlierRun& earlier) {
  const Job& job = prepared.job;
  const Fingerprint& saved = earlier.manifest.fingerprint;
  const auto refuse = [&](std::string_view subject, const std::optional<std::string>& change, std::string_view remedy) {
    if (!change) return;
    throw UserError(fmt::format("{} cannot be resumed, because {} has changed: {}. {} To start afresh, {}.",
                                earlier.folder.string(), subject, *change, remedy,
                                job.origins.contains("resume_from_checkpoint")
                                    ? "remove resume_from_checkpoint"
                                    : "choose another output_dir or set overwrite_output_dir: true"));
  };

  if (!stands_for_base(prepared.model_folder, saved)) {
    const std::string model = "the model " + job.model.name_or_path;
    constexpr std::string_view kRemedy = "Give the model that the run started from.";
    refuse("config.json of " + model, changed_config(saved.config, now.config), kRemedy);
    if (!now.base.empty()) refuse(model, changed_base(saved.base, now.base), kRemedy);
  }
  refuse("what is trained", changed_tuning(saved.trained, now.trained),
         "Restore the tuning method, its targets, its rank and its alpha, and any added tokens.");
  if (!keeps_data_position(job.resume)) return;
  refuse(fmt::format("the training data ({})", join(job.data.datasets)), changed_rows(saved.train, now.train),
         "Restore the files, the template, the cutoff, the split and the tokenizer, or set ignore_data_skip: true to "
         "go on with the new data.");
}

}  // namespace shardfit
