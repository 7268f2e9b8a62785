#include "checkpoint/same_job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/output_folder.h"
#include "config/job_fields.h"
#include "config/schedule.h"
#include "dataset/steps.h"

namespace shardfit {
namespace {

using Changes = std::vector<std::string>;

constexpr std::size_t kMostChangesNamed = 6;
constexpr std::string_view kAllowedByKey =
    "To go on from it with the job's settings all the same, set resume_from_checkpoint: true.";

[[noreturn]] void refuse_resume(const Job& job, const Path& checkpoint, std::string_view subject,
                                std::string_view change, std::string_view remedy) {
  throw UserError(fmt::format("{} cannot be resumed, because {} has changed: {}. {} To start afresh, {}.",
                              checkpoint.string(), subject, change, remedy,
                              !job.resume.automatic  ? "remove resume_from_checkpoint"
                              : job.output.overwrite ? "launch the job anew"
                                                     : "choose another output_dir or set overwrite_output_dir: true"));
}

Facts batch_facts(BatchSettings batch, Bearing bearing) {
  batch.ranks = 0;
  return facts_in(job_fields({.batch = batch}, bearing));
}

Facts order_of(const BatchSettings& batch) { return batch_facts(batch, kOnOrder); }

std::string size_text(const BatchSettings& batch, int ranks) {
  return fmt::format("{} a step ({} x {} x {})", counted(batch.rows_per_rank * batch.accumulation * ranks, "sample"),
                     batch.rows_per_rank, batch.accumulation, counted(ranks, "rank"));
}

Changes batch_changes(const BatchSettings& saved, const BatchSettings& now, bool resized) {
  Changes changes = resized ? changed_settings(batch_facts(saved, kOnBatch), batch_facts(now, kOnBatch)) : Changes();
  std::ranges::move(changed_settings(order_of(saved), order_of(now)), std::back_inserter(changes));
  return changes;
}

// Where the manifest has none, the run's folder may still tell.
Facts saved_settings(const EarlierRun& earlier, const Job& job) {
  Facts facts = earlier.manifest.provenance.stretches.back().settings;
  if (!facts.empty()) {  // A setting that its release did not have was at its default, which is null.
    for (const auto& setting : facts_in(job_settings(job, /*ranks=*/1))) facts.try_emplace(setting.first, "null");
    return facts;
  }
  try {
    facts = facts_in(read_json_object(earlier.folder.parent_path() / kRunInfoFile).value("settings", Json::object()));
  } catch (const UserError&) {
    return {};
  }
  // That file leaves out what is not set, what its release did not have, and the schedule's words.
  for (const char* key :
       {"template", "default_system", "val_size", "max_samples", "warmup_steps", "max_steps", "loraplus_lr_ratio",
        "mrl_dims", "optim", "quantization", "merged_adapters", "loss_scale_rules"}) {
    facts.try_emplace(key, "null");
  }
  facts.erase("lr_scheduler_kwargs");
  return facts;
}

class Comparison {
 public:
  Comparison(const PreparedJob& prepared, const Fingerprint& now, const EarlierRun& earlier)
      : prepared_(prepared),
        job_(prepared.job),
        now_(now),
        earlier_(earlier),
        saved_(earlier.manifest.fingerprint),
        settings_(saved_settings(earlier, prepared.job)) {}

  std::vector<std::string> run() {
    compare_model();
    if (takes_weights_only(job_.resume)) return {};
    compare_settings();
    if (keeps_data_position(job_.resume)) compare_rows();
    return warnings_;
  }

 private:
  [[noreturn]] void refuse(std::string_view subject, std::string_view change, std::string_view remedy) const {
    refuse_resume(job_, earlier_.folder, subject, change, remedy);
  }

  Changes changes_in(const Json& settings) const {
    Changes changes = changed_settings(settings_, facts_in(settings));
    for (std::string& change : changes) {
      const std::size_t end = change.find(' ');
      change.replace(0, end, key_of(job_, change.substr(0, end)));
    }
    return changes;
  }

  // The settings that differ are the cause of `effect`, so they come first.
  std::string explained(const Json& settings, const std::string& effect) const {
    Changes changes = changes_in(settings);
    changes.push_back(effect);
    return join(changes, "; ");
  }

  void compare_model() const {
    if (!stands_for_base(prepared_.model_folder, saved_)) {
      const std::string model = "the model " + job_.model.name_or_path;
      constexpr std::string_view kRemedy = "Give the model that the run started from.";
      if (const auto change = changed_config(saved_.config, now_.config)) {
        refuse("config.json of " + model, *change, kRemedy);
      }
      if (const auto change = changed_base(saved_.base, now_.base); change && !now_.base.empty()) {
        refuse(model, *change, kRemedy);
      }
    } else if (job_.resume.automatic && !job_.origins.contains("resume_from_checkpoint")) {
      // A checkpoint stands in for its base only where a resume is asked for. Here it is a new model to start from.
      refuse("the job",
             fmt::format("{} is {}, and the run started from that checkpoint's base",
                         key_of(job_, "model_name_or_path"), job_.model.name_or_path),
             kAllowedByKey);
    }
    if (const auto change = changed_tuning(saved_.trained, now_.trained)) {
      refuse("what is trained", explained(job_fields(job_, kOnTuning), *change),
             "Restore the tuning method, its targets, its rank and its alpha, and any added tokens.");
    }
  }

  // Whether a run of the job's length would have had the same learning rates so far. It is then the same run.
  bool length_is_free() const {
    const Manifest& manifest = earlier_.manifest;
    const auto saved_number = [this](const char* key) {
      return settings_.contains(key) ? std::strtod(settings_.at(key).c_str(), nullptr) : 0;
    };
    const auto total_steps = [&](double max_steps, double epochs) {
      BatchSettings batch = manifest.batch;
      batch.max_steps = static_cast<int64_t>(max_steps);
      batch.epochs = epochs;
      return StepSchedule(batch, saved_.train.examples, batch.ranks).total_steps();
    };
    const int64_t total = total_steps(job_.batch.max_steps, job_.batch.epochs);
    if (total < manifest.state.step) return true;  // The trainer refuses that in its own words.
    const LearningRateSchedule now(job_.schedule, 1, total);
    const LearningRateSchedule before(job_.schedule, 1,
                                      total_steps(saved_number("max_steps"), saved_number("num_train_epochs")));
    for (int64_t update = 0; update < manifest.state.updates; ++update) {
      if (now.rate(update) != before.rate(update)) return false;
    }
    return true;
  }

  void compare_settings() {
    if (settings_.empty() && job_.resume.automatic) {
      warnings_.push_back(
          fmt::format("{} does not say what settings it was trained with, so it is taken for this job's.",
                      earlier_.folder.string()));
    }
    // Adapters of different runs often have one name, and an adapter that was only moved is the same.
    const std::vector<Path>& adapters = job_.tuning.adapters;
    const bool by_weights = !adapters.empty() && saved_.inputs.contains(kStartAdapter);
    Json update = job_fields(job_, kOnUpdate);
    if (by_weights) update.erase("adapter_name_or_path");
    const std::string reference = saved_.inputs.contains(kReference) ? reference_checksum(prepared_) : "";
    if (!reference.empty()) {  // Likewise.
      update.erase("ref_model");
      update.erase("ref_model_adapters");
    }
    Changes changes = changes_in(update);
    if (!reference.empty() && saved_.inputs.at(kReference) != reference) {
      changes.emplace_back("ref_model or its adapter has other weights than the run's reference had");
    }
    if (by_weights && saved_.inputs.at(kStartAdapter) != adapter_checksum(adapters.front())) {
      changes.push_back(fmt::format("{} is {}, which has other weights than the run started from",
                                    key_of(job_, "adapter_name_or_path"), adapters.front().string()));
    }
    if (const Changes length = changes_in(job_fields(job_, kOnLength)); !length.empty() && !length_is_free()) {
      changes.push_back(join(length) + ", which changes the schedule of the learning rate");
    }
    if (changes.empty()) return;
    if (job_.resume.automatic) refuse("the job", first_few(changes, kMostChangesNamed), kAllowedByKey);
    warnings_.push_back(
        fmt::format("the run goes on with other settings than it had: {}.", first_few(changes, kMostChangesNamed)));
  }

  // Whether the files that the rows come from are the checkpoint's.
  bool same_inputs() const {
    if (!saved_.inputs.empty()) return saved_.inputs == input_checksums(prepared_);
    // It has no checksums of them, which leaves their names, their age and the user's word.
    if (!std::ranges::equal(saved_.train.files, now_.train.files, {}, &Facts::value_type::first,
                            &Facts::value_type::first)) {
      return false;
    }
    const auto saved_at = std::filesystem::last_write_time(earlier_.folder / kManifestFile);
    return !job_.resume.automatic || std::ranges::all_of(input_files(prepared_), [saved_at](const Path& file) {
      return std::filesystem::last_write_time(file) <= saved_at;
    });
  }

  void compare_rows() {
    const std::optional<std::string> change = changed_rows(saved_.train, now_.train);
    if (!change) return;
    Json selection = job_fields(job_, kOnSelection);
    selection.erase("eval_dataset");
    if (!changes_in(selection).empty() || !same_inputs()) {
      refuse(fmt::format("the training data ({})", join(job_.data.datasets)), explained(selection, *change),
             fmt::format("Restore the files, the split and the tokenizer, or set ignore_data_skip: true to go on with "
                         "the new data.{}",
                         saved_.inputs.empty() && job_.resume.automatic
                             ? " If only shardfit has been upgraded, set resume_from_checkpoint: true."
                             : ""));
    }
    const Changes keys = changes_in(job_fields(job_, kOnEncoding));
    if (!keys.empty() && job_.resume.automatic) refuse("the job", first_few(keys, kMostChangesNamed), kAllowedByKey);
    const std::string cause = !keys.empty() ? first_few(keys, kMostChangesNamed)
                              : saved_.inputs.empty()
                                  ? "either this release encodes them otherwise, or they were edited"
                                  : "the files and the settings are the same, so the cause is "
                                    "another release, or a template that gives the date";
    warnings_.push_back(
        fmt::format("the training rows are now encoded differently than when {} was saved ({}): {}. The run goes on "
                    "with all its state and the new tokens, so the loss may jump.",
                    earlier_.folder.string(), *change, cause));
  }

  const PreparedJob& prepared_;
  const Job& job_;
  const Fingerprint& now_;
  const EarlierRun& earlier_;
  const Fingerprint& saved_;
  const Facts settings_;  // The checkpoint's. Empty if they are not known.
  std::vector<std::string> warnings_;
};

}  // namespace

void keep_batch(Job& job, const EarlierRun& earlier, int ranks) {
  const BatchSettings& saved = earlier.manifest.batch;
  BatchSettings& batch = job.batch;
  const bool resized =
      saved.rows_per_rank * saved.accumulation * saved.ranks != batch.rows_per_rank * batch.accumulation * ranks;
  // The restart of a job that named a checkpoint finds the batch that it took over from there.
  if (job.resume.automatic && !job.origins.contains("resume_from_checkpoint")) {
    if (const Changes changes = batch_changes(saved, batch, resized); !changes.empty()) {
      refuse_resume(job, earlier.folder, "the job", join(changes),
                    "To go on from it all the same, set resume_from_checkpoint: true, and also ignore_data_skip: true "
                    "to take the job's batch in place of the checkpoint's.");
    }
  }
  if (resized) {
    (saved.ranks == ranks ? job.warnings : job.notes)
        .push_back(fmt::format("the run keeps its checkpoint's {}, where the job alone would make {}. To take the "
                               "job's, set ignore_data_skip: true.",
                               size_text(saved, saved.ranks), size_text(batch, ranks)));
  }
  if (order_of(saved) != order_of(batch)) {
    job.warnings.emplace_back(
        "the run keeps its checkpoint's order of rows, although the job's seed, shuffling, grouping or "
        "dataloader_drop_last "
        "differs. To take the job's, set ignore_data_skip: true.");
  }
  BatchSettings kept = saved;
  kept.epochs = batch.epochs;
  kept.max_steps = batch.max_steps;
  batch = kept;
}

bool same_batch(const BatchSettings& saved, const BatchSettings& now, int ranks) {
  return saved.rows_per_rank * saved.ranks == now.rows_per_rank * now.batch_ranks(ranks) &&
         saved.accumulation == now.accumulation && order_of(saved) == order_of(now);
}

std::vector<std::string> check_resumable(const PreparedJob& prepared, const Fingerprint& now,
                                         const EarlierRun& earlier) {
  return Comparison(prepared, now, earlier).run();
}

}  // namespace shardfit
