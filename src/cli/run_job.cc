#include "cli/run_job.h"

#include <fmt/core.h>
#include <malloc.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/inputs.h"
#include "cli/job_checks.h"
#include "cli/preparation.h"
#include "launch/output_folder.h"
#include "report/plan_report.h"

namespace shardfit {
namespace {

using JobLoader = std::function<Job(const RankCounter&)>;

bool trains(const Preparation& inputs) { return inputs.prepared().vectors_file.empty(); }

void check_steps(Preparation& inputs, int ranks) {
  Job& job = inputs.prepared().job;
  if (const auto problem = lacks_negatives(job, inputs.prepared().dataset.train_examples, ranks))
    throw UserError(*problem);
  if (const auto warning = schedule_ends_early(job, inputs.workload(), ranks)) job.warnings.push_back(*warning);
}

// Everything that can be checked without the weights. `ranks` are those of all nodes.
Preparation prepare(Job job, const EmbedFiles& embed, int ranks, bool show_progress, int threads) {
  Preparation inputs(std::move(job), Purpose::kTrain, {show_progress, embed.vectors});
  if (trains(inputs)) {
    inputs.read_data(threads);
    check_steps(inputs, ranks);
  } else {
    inputs.read_texts(embed.texts, threads);
  }
  return inputs;
}

// After find_weights(). Only the process that is, or that starts, rank 0 saves anything.
void finish_preparing(Preparation& inputs, bool saves) {
  if (saves && trains(inputs)) inputs.make_side_files();
  inputs.release_tokenizer();
}

void announce(const Preparation& inputs, const Plan& plan) {
  log_remarks(inputs.notes(), inputs.warnings());
  log_remarks({}, plan.warnings);
  if (trains(inputs) || !plan.fits) log_line(plan_text(plan, inputs.prepared().spec));
}

// Throws DoesNotFit.
Plan plan_for(const Preparation& inputs, const Hardware& hardware, bool speaks) {
  const PreparedJob& prepared = inputs.prepared();
  Plan plan = make_plan(prepared.job, prepared.spec, inputs.workload(), hardware, prepared.tuning);
  if (plan.fits) return plan;
  if (speaks) announce(inputs, plan);
  throw DoesNotFit("the job does not fit, so it was not started. The plan says what is short, and what would fit.");
}

// The first thing that is written.
void start(Preparation& inputs, const Plan& plan) {
  announce(inputs, plan);
  if (!trains(inputs)) return;
  OutputSettings& output = inputs.prepared().job.output;
  if (output.add_version) {
    output.dir = make_version_folder(output.dir);
    log_note(fmt::format("this run's files go to {}.", output.dir.string()));
  }
  if (const auto warning = earlier_checkpoints(output.dir)) log_warning(*warning);
  write_file(output.dir / "plan.json", plan_json(plan));
}

// The plan is made once all ranks have said what memory they have.
void run_with_shared_plan(Preparation& inputs, const Hardware& node, const World& world, const FailRank& fail) {
  const auto agree_on_plan = [&](const ShareText& share) {
    const int node_index = world.node_known ? world.node : nodes_by_host(share(host_name()))[world.rank];
    const auto reports = share(hardware_report(node, world.local_rank, node_index));
    Plan plan = plan_for(inputs, join_hardware_reports(reports), world.local_rank == 0);
    if (world.rank == 0) start(inputs, plan);
    OutputSettings& output = inputs.prepared().job.output;
    if (output.add_version) output.dir = share(output.dir).front();
    return plan;
  };
  run_engine(node.kind, {inputs.prepared(), world, agree_on_plan, fail});
}

int launch_and_run(const JobLoader& load, const EmbedFiles& embed) {
  const Nodes nodes = nodes_from_environment();
  Job job = load([&nodes](const ResourceSettings& resources) { return nodes.count * local_rank_count(resources); });
  const int ranks = local_rank_count(job.resources);
  Preparation inputs = prepare(std::move(job), embed, nodes.count * ranks, true, usable_cores());
  const Hardware node = probe_hardware(inputs.prepared().job, ranks);
  check_engine_runs(node);
  if (nodes.count > 1) {
    inputs.find_weights();
    finish_preparing(inputs, nodes.index == 0);
    return launch_ranks(nodes, ranks, [&](const World& world, const FailRank& fail) {
      run_with_shared_plan(inputs, node, world, fail);
    });
  }

  Plan plan = plan_for(inputs, node, true);  // A job that does not fit downloads no weights.
  if (inputs.find_weights()) plan = plan_for(inputs, node, true);
  finish_preparing(inputs, true);
  start(inputs, plan);
  return launch_ranks(nodes, ranks, [&](const World& world, const FailRank& fail) {
    run_engine(node.kind, {inputs.prepared(), world, [&plan](const ShareText& /*share*/) { return plan; }, fail});
  });
}

// Under another launcher, each process reads the inputs for itself.
void run_as_rank(const JobLoader& load, const EmbedFiles& embed, const World& world) {
  Job job = load([&world](const ResourceSettings& /*resources*/) { return world.size; });
  if (job.resources.nproc.value_or(world.local_size) != world.local_size) {
    throw UserError(fmt::format("--nproc asks for {}, but the launcher started {} on this node. Leave --nproc out.",
                                counted(job.resources.nproc.value_or(0), "rank"), world.local_size));
  }
  // One rank of a node fills the token cache while the others wait for it, so it may take all the cores.
  Preparation inputs = prepare(std::move(job), embed, world.size, world.rank == 0, usable_cores());
  const Hardware node = probe_hardware(inputs.prepared().job, world.local_size);
  check_engine_runs(node);
  inputs.find_weights();
  finish_preparing(inputs, world.rank == 0);
  run_with_shared_plan(inputs, node, world, [&world](const std::exception& error) { fail_rank(world, error); });
}

}  // namespace

int run_job(const JobLoader& load, const EmbedFiles& embed) {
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
