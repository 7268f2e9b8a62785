#include "checkpoint/checkpoint_store.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/disk_room.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/result_files.h"
#include "checkpoint/same_job.h"
#include "checkpoint/saved_weights.h"
#include "checkpoint/state_file.h"
#include "config/job_fields.h"
#include "dataset/checksum.h"
#include "launch/failure.h"

namespace shardfit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLogFile = "trainer_state.json";
constexpr std::chrono::seconds kVisibilityDelay(5);  // A network file system may show a new name late.

bool appears(const Path& path) {
  const auto deadline = std::chrono::steady_clock::now() + kVisibilityDelay;
  std::error_code absent;
  while (!fs::exists(path, absent)) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const fs::directory_iterator listing(path.parent_path(), absent);  // Makes NFS ask its server again.
  }
  return true;
}

CheckedFile checked(const Path& folder, const std::string& name, CheckedFile::Role role) {
  const File file = File::open_for_reading(folder / name);
  return {name, role, file.size(), checksum_of(file)};
}

void check_file(const Path& folder, const CheckedFile& listed) {
  const Path path = folder / listed.name;
  if (std::error_code absent; !fs::exists(path, absent)) throw UserError(path.string() + ": it is missing.");
  const File file = File::open_for_reading(path);
  if (file.size() != listed.size) {
    throw UserError(fmt::format("{}: it has {}, and was saved with {}.", path.string(),
                                counted(file.size().count, "byte"), with_commas(listed.size.count)));
  }
  if (checksum_of(file) != listed.checksum) {
    throw UserError(path.string() + ": it does not match its checksum, so its content has changed since it was saved.");
  }
}

// What a rank tells the others of its part: "+<bytes> <checksum>", or "-<error>".
std::string report_of(const std::function<CheckedFile()>& write) {
  try {
    const CheckedFile file = write();
    return fmt::format("+{} {}", file.size.count, file.checksum);
  } catch (const RunError& error) {
    return fmt::format("-{}", error.what());
  }
}

CheckedFile part_in(const std::string& report, int rank) {
  if (!report.starts_with('+')) throw RunError(report.substr(1));
  const std::size_t space = report.find(' ');
  const Bytes size{parse_integer(report.substr(1, space - 1)).value_or(0)};
  return {state_file_name(rank), CheckedFile::Role::kState, size, report.substr(space + 1)};
}

}  // namespace

CheckpointStore::CheckpointStore(const PreparedJob& prepared, const Plan& plan, int rank, ShareText share)
    : prepared_(prepared),
      output_(prepared_.job.output),
      plan_(plan),
      rank_(rank),
      ranks_(plan.placement.ranks),
      share_(std::move(share)),
      saves_state_(!output_.save_only_model) {
  if (ranks_ > 1) check_folder_is_shared();
  provenance_.stretches.front().settings = facts_in(job_settings(prepared_.job, ranks_));
  if (rank_ != 0) return;
  fingerprint_ = fingerprint_of(prepared_);
  fingerprint_.inputs = input_checksums(prepared_);
}

void CheckpointStore::check_folder_is_shared() {
  const Path own = probe_file(output_.dir);
  if (rank_ == 0) write_file(own, "");
  const std::string name = share_(own.filename()).front();
  const std::vector<std::string> blind = share_(appears(output_.dir / name) ? "" : host_name());
  if (std::error_code ignored; rank_ == 0) fs::remove(own, ignored);

  const auto first = std::ranges::find_if(blind, [](const std::string& host) { return !host.empty(); });
  if (first == blind.end()) return;
  const std::string problem = fmt::format("{}: rank {} on {} does not see rank 0's output_dir", output_.dir.string(),
                                          first - blind.begin(), *first);
  if (output_.load_best_at_end) {
    throw UserError(problem +
                    ", and all ranks read the best checkpoint from there. Choose a folder that all hosts share.");
  }
  if (saves_state_ && (output_.save.unit != Cadence::Unit::kNever || output_.result_in_checkpoint)) {
    throw UserError(problem +
                    ", and each rank saves its own part of a checkpoint there. Choose a folder on a file system that "
                    "all hosts share, or set save_only_model: true.");
  }
  if (saves_state_ && rank_ == 0) log_warning(problem + ", so a signal will save the weights only.");
  saves_state_ = false;
}

// Runs `check` on every rank, and throws on all of them what it threw on the first.
void CheckpointStore::agree(const std::function<void()>& check) {
  std::string problem;
  try {
    check();
  } catch (const NewerCheckpoint&) {
    throw;
  } catch (const UserError& error) {
    problem = error.what();
  } catch (const RunError& error) {
    problem = error.what();  // A disk that cannot be read.
  }
  for (const std::string& found : share_(problem)) {
    if (!found.empty()) throw UserError(found);
  }
}

void CheckpointStore::verify(const Path& folder, const std::vector<CheckedFile>& files) {
  if (rank_ == 0) show_status("Verifying " + folder.string());
  agree([&] {
    std::vector<Bytes> dealt(ranks_);
    for (const CheckedFile& file : files) {
      const auto reader = std::ranges::min_element(dealt);
      *reader += file.size;
      if (reader - dealt.begin() == rank_) check_file(folder, file);
    }
  });
}

// Throws UserError for damage only.
ResumePoint CheckpointStore::open(const Path& folder) {
  ResumePoint point{folder};
  const bool own = !share_(is_own_checkpoint(folder) ? "own" : "").front().empty();
  if (!own) {
    agree([&] { point.weights = index_foreign_weights(prepared_, folder); });
    return point;
  }
  Manifest& manifest = point.manifest.emplace();
  agree([&] { manifest = read_manifest(folder); });
  if (prepared_.job.resume.only_model) {
    std::erase_if(manifest.files, [](const CheckedFile& file) { return file.role == CheckedFile::Role::kState; });
  }
  verify(folder, manifest.files);
  return point;
}

void CheckpointStore::accept(ResumePoint& point) {
  latest_ = point.folder;
  if (!point.manifest || takes_weights_only(prepared_.job.resume)) {
    provenance_.start = public_name(point.folder.string());
  }
  if (!point.manifest) return;
  Manifest& manifest = *point.manifest;
  if (!share_(stands_for_base(prepared_.model_folder, manifest.fingerprint) ? "yes" : "").front().empty()) {
    fingerprint_.config = manifest.fingerprint.config;  // Later checkpoints still name the true base.
    fingerprint_.base = manifest.fingerprint.base;
    base_read_ = true;
  }
  read_base();
  agree([&] {
    if (rank_ != 0) return;
    for (const std::string& warning : check_resumable(prepared_, fingerprint_, {point.folder, manifest})) {
      log_warning(warning);
    }
  });
  if (keeps_data_position(prepared_.job.resume) && !same_batch(manifest.batch, prepared_.job.batch, ranks_)) {
    throw UserError(
        fmt::format("{} has another batch than the later checkpoint that the job was planned for. Name it "
                    "in resume_from_checkpoint.",
                    point.folder.string()));
  }
  point.weights = index_own_weights(prepared_, point.folder, manifest);
  if (takes_weights_only(prepared_.job.resume)) return;

  const Facts settings = provenance_.stretches.back().settings;
  provenance_ = manifest.provenance;
  if (provenance_.stretches.back().settings != settings)
    provenance_.stretches.push_back({manifest.state.step, settings});
  continues_run_ = continues_in_place(prepared_.job);
  latest_step_ = manifest.state.step;

  // Other tokens have another loss.
  const bool other_rows = rank_ == 0 && changed_rows(manifest.fingerprint.train, fingerprint_.train);
  if (!share_(other_rows ? "yes" : "").front().empty()) manifest.state.trend = {};
  const std::string change =
      share_(rank_ == 0 ? changed_rows(manifest.fingerprint.evaluation, fingerprint_.evaluation).value_or("") : "")[0];
  if (change.empty()) return;
  if (rank_ == 0) {
    log_warning(fmt::format("the evaluation data has changed: {}. Earlier evaluations no longer count.", change));
  }
  manifest.state.standings = {};
}

std::optional<ResumePoint> CheckpointStore::find_resume_point() {
  const ResumeSettings& resume = prepared_.job.resume;
  const bool resumes = resume.from == ResumeSettings::From::kFolder;
  // Rank 0's view counts: a host that cannot see its checkpoint must say so, and not start afresh.
  std::string listed;
  for (const Path& folder : rank_ == 0 && resumes ? resume_candidates(resume.folder) : std::vector<Path>()) {
    listed += folder.string() + '\0';
  }
  const std::vector<std::string> candidates = split_list(share_(listed).front(), '\0');

  for (const std::string& folder : candidates) {
    ResumePoint point;
    try {
      point = open(folder);
    } catch (const NewerCheckpoint&) {
      throw;
    } catch (const UserError& damage) {
      const bool own = is_own_checkpoint(folder);
      if (&folder == &candidates.back()) {
        throw UserError(fmt::format("{} cannot be resumed, and there is no checkpoint before it. {}{}", folder,
                                    damage.what(), own ? " Restore it from a copy, or start afresh elsewhere." : ""));
      }
      if (rank_ == 0) {
        log_warning(fmt::format("{} {}, so the one before it is tried. {}", folder,
                                own ? "is damaged" : "cannot be used", damage.what()));
      }
      continue;
    }
    accept(point);
    return point;
  }
  return std::nullopt;
}

void CheckpointStore::read_base() {
  if (std::exchange(base_read_, true)) return;
  if (rank_ == 0) show_status("Taking the model's fingerprint");
  fingerprint_.base = base_checksums(prepared_, rank_, ranks_, share_);
}

void CheckpointStore::make_room(int64_t saves) {
  if (saves > 0) read_base();  // Now, so that the files are those that are loaded.
  if (rank_ != 0) return;
  const Job& job = prepared_.job;
  remove_leftovers(output_.dir);
  recover_result(output_.dir);
  if (!continues_run_) provenance_.run = new_run_in(output_.dir);
  // An automatic resume under overwrite_output_dir is a restart, whose launch may not have removed them all yet.
  const bool replaces = output_.overwrite && (!continues_in_place(job) || job.resume.automatic);
  earlier_ =
      EarlierCheckpoints::in(output_.dir, continues_run_ ? std::optional(provenance_.run) : std::nullopt, replaces);

  if (replaces && !earlier_.folders.empty()) {
    log_note(fmt::format("overwrite_output_dir removes {} of an earlier run from {}, once this run has saved.",
                         counted(std::ssize(earlier_.folders), "checkpoint"), output_.dir.string()));
  }

  const Bytes result = result_size(prepared_);
  const DiskDemand demand{
      .checkpoint = saves_state_ ? plan_.checkpoint_disk + carried_size(prepared_) : result,
      .result = output_.result_in_checkpoint ? Bytes{} : result,
      .saves = saves,
      .limit = output_.save_total_limit,
      .held = continues_run_ ? std::ssize(prunable_checkpoints(output_.dir, provenance_.run, latest_step_)) : 0,
      .earlier_run = earlier_.removable_size()};
  if (saves == 0) return check_room(output_.dir, demand.peak(), "the result", "or choose another output_dir");
  check_room(output_.dir, demand.peak(),
             fmt::format("the run's output, with {} of {} to save,", counted(saves, "checkpoint"),
                         format_bytes(demand.checkpoint)),
             fmt::format("choose another output_dir, or keep less: {}{}",
                         saves > 2 && demand.limit != 1 ? "set a lower save_total_limit, raise save_steps"
                                                        : "set save_strategy: \"no\"",
                         saves_state_ ? ", or set save_only_model: true" : ""));
}

Provenance CheckpointStore::provenance(int64_t step) const {
  Provenance done = provenance_;
  if (done.stretches.size() > 1 && done.stretches.back().after_step >= step) done.stretches.pop_back();
  return done;
}

// Leaves the checkpoint whole in its staging folder, as far as rank 0 is concerned.
void CheckpointStore::write(const LoopState& state, const Contents& contents) {
  const Path staged = staging_folder(output_.dir, state.step);
  if (rank_ == 0) {
    std::error_code error;
    fs::create_directories(staged / kStateFolder, error);
    if (error) throw RunError(fmt::format("{}: cannot be made: {}.", staged.string(), error.message()));
  }
  share_("");
  contents.model(staged);

  std::vector<std::string> reports;
  if (saves_state_) {
    appears(staged / kStateFolder);
    reports = share_(report_of([&] { return contents.state(staged); }));
  }
  if (rank_ != 0) return;

  Manifest manifest{prepared_.launch, state, prepared_.job.batch, plan_.placement, fingerprint_};
  manifest.provenance = provenance(state.step);
  manifest.batch.ranks = manifest.batch.batch_ranks(ranks_);
  for (int rank = 0; rank < std::ssize(reports); ++rank) manifest.files.push_back(part_in(reports[rank], rank));
  for (const fs::directory_entry& entry : fs::directory_iterator(staged)) {
    if (entry.path().extension() != ".safetensors") continue;
    manifest.files.push_back(checked(staged, entry.path().filename(), CheckedFile::Role::kWeights));
  }
  for (const std::string& name : contents.others(staged)) {
    manifest.files.push_back(checked(staged, name, CheckedFile::Role::kLog));
  }
  contents.log(staged);
  manifest.files.push_back(checked(staged, kLogFile, CheckedFile::Role::kLog));
  std::ranges::sort(manifest.files, {}, &CheckedFile::name);
  write_file(staged / kManifestFile, manifest_text(manifest));

  std::map<std::string, std::string> checksums;
  for (const CheckedFile& file : manifest.files) checksums[file.name] = file.checksum;
  FileNames names = files_below(staged);
  std::erase(names, kOwnFilesRecord);
  OwnFiles(staged).record(names, OwnFiles::Part::kModel, checksums);
}

Path CheckpointStore::save(const LoopState& state, const Contents& contents, bool cut_short) {
  const Path folder = checkpoint_folder(output_.dir, state.step);
  read_base();
  if (rank_ == 0) show_status("Saving " + folder.string());
  try {
    write(state, contents);
    if (cut_short) earlier_.may_remove = false;  // The user may have just seen which folder this is.
    if (rank_ == 0) commit_checkpoint(output_.dir, state.step, earlier_);
  } catch (const RunError& error) {
    if (rank_ != 0 || dynamic_cast<const LostTouch*>(&error) || dynamic_cast<const SharedFailure*>(&error)) throw;
    remove_leftovers(output_.dir);
    throw RunError(fmt::format("{} could not be saved. {} {}", folder.string(), error.what(),
                               latest_.empty() ? "The run has no earlier checkpoint."
                                               : latest_.string() + " is whole, and the run can go on from it."));
  }
  latest_step_ = state.step;
  prune(state);
  share_("");  // No rank goes on, or ends, before the checkpoint is safe.
  return latest_ = folder;
}

void CheckpointStore::prune(const LoopState& state) const {
  if (rank_ != 0 || state.failures > 0) return;  // After a step that was not finite, these weights may be at fault.
  const Scored best = state.standings.best_checkpoint.value_or(Scored{});
  prune_checkpoints(output_.dir, provenance_.run, output_.save_total_limit, latest_step_,
                    {best.step, state.sound_step});
}

void CheckpointStore::result_is_saved() {
  if (rank_ != 0) return;
  if (output_.result_in_checkpoint) remove_result(output_.dir);
  earlier_.clear();
}

WeightIndex CheckpointStore::verified_weights(const Path& folder) {
  Manifest manifest;
  agree([&] { manifest = read_manifest(folder); });
  std::erase_if(manifest.files, [](const CheckedFile& file) { return file.role != CheckedFile::Role::kWeights; });
  verify(folder, manifest.files);
  return index_own_weights(prepared_, folder, manifest);
}

}  // namespace shardfit
