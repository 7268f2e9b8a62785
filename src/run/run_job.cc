#include "run/run_job.h"

#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <csignal>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/checkpoint_folders.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/output_lock.h"
#include "checkpoint/resume.h"
#include "checkpoint/same_job.h"
#include "launch/signals.h"
#include "report/plan_report.h"
#include "report/run_info.h"
#include "report/run_log.h"
#include "run/inputs.h"
#include "run/job_checks.h"
#include "run/predict.h"
#include "run/preparation.h"
#include "run/savings.h"
#include "run/upload.h"

namespace shardfit {
namespace {

using JobLoader = std::function<Job(const RankCounter&)>;

bool trains(const Preparation& inputs) { return inputs.prepared().trains(); }

// A run that may be restarted by another launcher cannot judge its output folder before its ranks have met.
bool may_be_a_restart(const World& world) {
  return world.attempt != "0" || environment("TORCHELASTIC_MAX_RESTARTS").value_or("0") != "0";
}

// Reads all inputs but the weights.
Preparation prepare(Job job, const EmbedFiles& embed, Preparation::Options options) {
  options.vectors_file = embed.vectors;
  // In a restart, the checkpoint that the job names may have been pruned. That is settled once the ranks have met.
  if (job.trains && embed.vectors.empty() && options.checks_output) settle_resume(job);
  Preparation inputs(std::move(job), Purpose::kTrain, options);
  if (embed.vectors.empty()) {
    inputs.read_data(usable_cores());
  } else {
    inputs.read_texts(embed.texts, usable_cores());
  }
  return inputs;
}

// Takes over the batch of the checkpoint that the job resumes, if any, and returns its placement.
// `ranks` are those of all nodes.
std::optional<Placement> look_back(Preparation& inputs, int ranks) {
  if (!trains(inputs)) return std::nullopt;
  PreparedJob& prepared = inputs.prepared();
  Job& job = prepared.job;
  const std::optional<EarlierRun> earlier = find_earlier_run(job);
  if (earlier && keeps_data_position(job.resume)) keep_batch(job, *earlier, ranks);
  if (const auto problem = lacks_negatives(job, prepared.dataset.train_examples, ranks)) throw UserError(*problem);
  if (const auto warning = schedule_ends_early(job, inputs.workload(), ranks)) job.warnings.push_back(*warning);
  return earlier ? std::optional(earlier->manifest.placement) : std::nullopt;
}

// What follows a run that is done, in the process that is, or that starts, rank 0.
struct Sequel {
  bool uploads = false;
  bool predicts_alone = false;  // After an evaluation, with the model that the job names.
  std::optional<Prediction> prediction;

  int follow(int status, const Job& job) const {
    if (status != kExitDone) return status;
    if (prediction) prediction->run_on_result(result_folder(job.output));
    if (predicts_alone) predict_only(job);
    if (uploads) upload_result(job, result_folder(job.output));
    return status;
  }
};

// After find_weights(). Only that process saves anything.
Sequel finish_preparing(Preparation& inputs, const Hardware& node, bool saves) {
  const Job& job = inputs.prepared().job;
  Sequel sequel{.uploads = saves && trains(inputs) && !job.output.upload.repository.empty()};
  if (saves && trains(inputs)) inputs.make_side_files();
  if (saves && job.predicts && job.trains) sequel.prediction.emplace(inputs, node);
  sequel.predicts_alone = saves && job.predicts && !job.trains;
  if (sequel.uploads) prepare_upload(job);
  inputs.release_tokenizer();
  return sequel;
}

void announce(const Preparation& inputs, const Plan& plan) {
  log_remarks(inputs.notes(), inputs.warnings());
  log_remarks({}, plan.warnings);
  if (trains(inputs) || !plan.fits) log_line(plan_text(plan, inputs.prepared().spec));
}

// Throws DoesNotFit.
Plan plan_for(const Preparation& inputs, const Hardware& hardware, const std::optional<Placement>& earlier,
              bool speaks) {
  const PreparedJob& prepared = inputs.prepared();
  Plan plan = make_plan(prepared.job, prepared.spec, inputs.workload(), hardware, prepared.tuning, earlier);
  if (speaks) offer_savings(inputs, inputs.workload(), hardware, plan);
  if (plan.fits) return plan;
  if (speaks) announce(inputs, plan);
  throw DoesNotFit("the job does not fit, so it was not started. The plan says what is short, and what would fit.");
}

// The first thing that is written. The run holds the lock for as long as it lasts.
std::unique_ptr<OutputLock> start(Preparation& inputs, const Plan& plan) {
  Job& job = inputs.prepared().job;
  OutputSettings& output = job.output;
  if (!trains(inputs)) {
    if (job.evaluates_only && !output.add_version) check_judges_result(inputs.prepared());
    announce(inputs, plan);
    if (!job.evaluates_only) return nullptr;
    if (std::exchange(output.add_version, false)) output.dir = make_version_folder(output.dir);
    return std::make_unique<OutputLock>(output.dir);
  }
  if (const std::optional<EarlierRun> earlier = find_earlier_run(job)) {
    check_resumable(inputs.prepared(), fingerprint_of(inputs.prepared()), *earlier);
  }
  inputs.check_output();
  const bool versioned = std::exchange(output.add_version, false);
  if (versioned) output.dir = make_version_folder(output.dir);
  auto lock = std::make_unique<OutputLock>(output.dir);
  inputs.check_output();  // Another run may have ended there while this one waited for the lock.
  check_way_is_clear(inputs.prepared(), run_file_names(output), output.overwrite || continues_in_place(job));

  announce(inputs, plan);
  if (versioned) log_note(fmt::format("this run's files go to {}.", output.dir.string()));
  write_run_info(job, plan, inputs.workload());
  return lock;
}

void settle_launch(PreparedJob& prepared, const World& world, const ShareText& share) {
  Job& job = prepared.job;
  // A node that only follows another's restart still counts its first attempt.
  const std::vector<std::string> attempts = share(world.attempt);
  const bool restarted = std::ranges::count(attempts, "0") < world.size;
  if (!restarted && world.rank == 0) forget_earlier_launch(job);
  prepared.launch = share(restarted && world.rank == 0 ? recorded_launch(job) : "").front();
  if (resume_own_run(job, prepared.launch)) return;
  prepared.launch = new_launch(job);
  settle_resume(job);
}

// The plan is made once all ranks have said what memory they have.
void run_with_shared_plan(Preparation& inputs, const Hardware& node, const World& world, const FailRank& fail) {
  PreparedJob& prepared = inputs.prepared();
  std::unique_ptr<OutputLock> lock;
  const auto agree_on_plan = [&](const ShareText& share) {
    if (trains(inputs)) settle_launch(prepared, world, share);

    const int node_index = world.node_known ? world.node : nodes_by_host(share(host_name()))[world.rank];
    const auto reports = share(hardware_report(node, world.local_rank, node_index));
    Plan plan = plan_for(inputs, join_hardware_reports(reports), look_back(inputs, world.size), world.local_rank == 0);
    if (world.rank == 0) lock = start(inputs, plan);
    if (lock && trains(inputs)) record_launch(prepared.job.output.dir, prepared.launch);
    const std::string dir = share(prepared.job.output.dir).front();
    if (std::exchange(prepared.job.output.add_version, false)) prepared.job.output.dir = dir;
    return plan;
  };
  run_engine(node.kind, {prepared, world, agree_on_plan, fail});
  if (lock && trains(inputs)) forget_launch(prepared.job.output.dir);
}

int launch_and_run(const JobLoader& load, const EmbedFiles& embed) {
  const Nodes nodes = nodes_from_environment();
  Job job = load([&nodes](const ResourceSettings& resources) { return nodes.count * local_rank_count(resources); });
  if (!job.trains && !job.evaluates_only) return nodes.index == 0 ? predict_only(job) : kExitDone;
  const int ranks = local_rank_count(job.resources);
  const Supervision supervision{job.resources.max_restarts, job.resources.silence_seconds};
  const bool may_rejoin = nodes.count > 1 && supervision.max_restarts > 0;
  Preparation inputs = prepare(std::move(job), embed, {.checks_output = !may_rejoin});
  PreparedJob& prepared = inputs.prepared();
  const Hardware node = probe_hardware(prepared.job, ranks);
  check_engine_runs(node);
  if (nodes.count > 1) {
    inputs.find_weights();
    const Sequel sequel = finish_preparing(inputs, node, nodes.index == 0);
    const auto body = [&](const World& world, const FailRank& fail) {
      run_with_shared_plan(inputs, node, world, fail);
    };
    return sequel.follow(launch_ranks(nodes, ranks, body, supervision), prepared.job);
  }

  const std::optional<Placement> earlier = look_back(inputs, ranks);
  Plan plan = plan_for(inputs, node, earlier, true);  // A job that does not fit downloads no weights.
  if (inputs.find_weights()) plan = plan_for(inputs, node, earlier, true);
  const Sequel sequel = finish_preparing(inputs, node, true);
  const std::unique_ptr<OutputLock> lock = start(inputs, plan);
  prepared.launch = new_launch(prepared.job);
  const auto body = [&](const World& world, const FailRank& fail) {
    if (world.attempt != "0" && trains(inputs)) resume_own_run(prepared.job, prepared.launch);
    run_engine(node.kind, {prepared, world, [&plan](const ShareText& /*share*/) { return plan; }, fail});
  };
  return sequel.follow(launch_ranks(nodes, ranks, body, supervision), prepared.job);
}

// Under another launcher, each process reads the inputs for itself.
void run_as_rank(const JobLoader& load, const EmbedFiles& embed, const World& world) {
  Job job = load([&world](const ResourceSettings& /*resources*/) { return world.size; });
  if (!job.trains && !job.evaluates_only) {
    if (world.rank == 0) predict_only(job);
    return;
  }
  if (job.resources.nproc.value_or(world.local_size) != world.local_size) {
    throw UserError(fmt::format("--nproc asks for {}, but the launcher started {} on this node. Leave --nproc out.",
                                counted(job.resources.nproc.value_or(0), "rank"), world.local_size));
  }
  if (job.resources.max_restarts > 0) {
    job.warnings.emplace_back("--max-restarts has no effect under another launcher. Give it to torchrun.");
  }
  // At once, since this attempt may fail before its ranks meet. One of several nodes cannot tell that it is the first.
  if (job.trains && embed.vectors.empty() && world.rank == 0 && world.attempt == "0" &&
      world.local_size == world.size) {
    forget_earlier_launch(job);
  }
  // One rank of a node fills the token cache while the others wait for it, so it may take all the cores.
  Preparation inputs =
      prepare(std::move(job), embed, {.show_progress = world.rank == 0, .checks_output = !may_be_a_restart(world)});
  const Hardware node = probe_hardware(inputs.prepared().job, world.local_size);
  check_engine_runs(node);
  inputs.find_weights();
  const Sequel sequel = finish_preparing(inputs, node, world.rank == 0);
  run_with_shared_plan(inputs, node, world, [&world](const std::exception& error) { fail_rank(world, error); });
  sequel.follow(kExitDone, inputs.prepared().job);  // A rank that fails or is stopped does not return.
}

}  // namespace

int run_job(const JobLoader& load, const EmbedFiles& embed) {
  exit_on_signals();
  // A closed socket or a file size limit should come back as an error that can be explained.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  mallopt(M_ARENA_MAX, 1);  // One heap for all threads: what one frees, another reuses, and the reserve holds.

  const std::optional<World> world = world_from_environment();
  if (!world) return launch_and_run(load, embed);
  try {
    run_as_rank(load, embed, *world);
  } catch (const std::exception& error) {
    fail_rank(*world, error);
  }
  return kExitDone;
}

}  // namespace shardfit
