#include <fmt/core.h>
#include <malloc.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/inputs.h"
#include "config/load.h"
#include "launch/engine.h"
#include "launch/output_folder.h"
#include "report/plan_report.h"

namespace shardfit {
namespace {

// Everything that can be checked before a weight is read. The cheap checks come first, and the download last.
// `leader` is false for the ranks of another launcher that should keep quiet.
PreparedJob prepare(Job job, bool leader, int threads) {
  PreparedJob prepared{std::move(job)};
  const ModelSettings& model = prepared.job.model;
  prepared.model_folder = locate(model, ModelFiles::kTokenizer, leader);
  prepared.spec = read_model_spec(prepared.model_folder / "config.json");
  if (!prepared.spec.cannot_train.empty()) throw UserError(prepared.spec.cannot_train);
  check_output_folder(prepared.job.output, prepared.model_folder);
  prepared.dataset =
      load_dataset(prepared.job.data, Tokenizer(prepared.model_folder), prepared.spec.vocabulary, threads);
  return prepared;
}

void find_weights(PreparedJob& prepared, bool leader) {
  prepared.model_folder = locate(prepared.job.model, ModelFiles::kWeights, leader);
  prepared.weights = index_weights(prepared.model_folder, prepared.spec);
}

void announce(const PreparedJob& prepared, const Plan& plan) {
  log_remarks(prepared.job.notes, prepared.job.warnings);
  log_remarks(prepared.dataset.notes, prepared.dataset.warnings);
  log_remarks({}, plan.warnings);
  log_line(plan_text(plan, prepared.spec));
}

// Throws DoesNotFit.
Plan plan_for(const PreparedJob& prepared, const Hardware& hardware, bool leader) {
  Plan plan = make_plan(prepared.job, prepared.spec, workload_of(prepared.dataset), hardware);
  if (plan.fits) return plan;
  if (leader) announce(prepared, plan);
  throw DoesNotFit("the job does not fit, so it was not started. The plan says what is short, and what would fit.");
}

void start(const PreparedJob& prepared, const Plan& plan) {
  announce(prepared, plan);
  write_file(prepared.job.output.dir / "plan.json", plan_json(plan));
}

// Each forked rank would otherwise carry a copy of the heap that the tokenizer left behind.
void return_free_heap() { malloc_trim(0); }

int launch_and_train(const Arguments& arguments) {
  PreparedJob prepared = prepare(load_job(arguments, Purpose::kTrain, local_rank_count), true, usable_cores());
  const int ranks = local_rank_count(prepared.job.resources);
  const Plan plan = plan_for(prepared, probe_hardware(prepared.job, ranks), true);
  find_weights(prepared, true);
  start(prepared, plan);
  return_free_heap();
  return launch_ranks(ranks, [&](const World& world, const FailRank& fail) {
    run_engine(plan.hardware.kind, {prepared, world, [&plan](const ShareText& /*share*/) { return plan; }, fail});
  });
}

// Each process reads the inputs for itself, and the plan is made once all have said what memory they have.
void train_as_rank(const Arguments& arguments, const World& world) {
  const bool leader = world.rank == 0;
  Job job =
      load_job(arguments, Purpose::kTrain, [&world](const ResourceSettings& /*resources*/) { return world.size; });
  if (job.resources.nproc.value_or(world.local_size) != world.local_size) {
    throw UserError(fmt::format("--nproc asks for {}, but the launcher started {} on this node. Leave --nproc out.",
                                counted(job.resources.nproc.value_or(0), "rank"), world.local_size));
  }
  PreparedJob prepared = prepare(std::move(job), leader, std::max(1, usable_cores() / world.local_size));
  find_weights(prepared, leader);
  const Hardware node = probe_hardware(prepared.job, world.local_size);
  return_free_heap();

  const auto agree_on_plan = [&](const ShareText& share) {
    const auto reports = share(hardware_report(node, world.local_rank, world.node));
    Plan plan = plan_for(prepared, join_hardware_reports(reports), world.local_rank == 0);
    if (leader) start(prepared, plan);
    return plan;
  };
  run_engine(node.kind,
             {prepared, world, agree_on_plan, [&world](const std::exception& error) { fail_rank(world, error); }});
}

}  // namespace

int train_command(Arguments arguments) {  // NOLINT(performance-unnecessary-value-param): the commands' one signature.
  // A closed socket or a file size limit should come back as an error that can be explained.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  mallopt(M_ARENA_MAX, 1);  // One heap for all threads: what one frees, another reuses, and the reserve holds.

  const std::optional<World> world = world_from_environment();
  if (!world) return launch_and_train(arguments);
  try {
    train_as_rank(arguments, *world);
  } catch (const std::exception& error) {
    fail_rank(*world, error);
  }
  return kExitDone;
}

}  // namespace shardfit
