#include "train/run.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include <cstdio>
#include <optional>

#include "launch/binding.h"
#include "launch/failure.h"
#include "launch/signals.h"
#include "objectives/embedding_objective.h"
#include "platform/watched.h"
#include "report/evaluation_results.h"
#include "train/agreement.h"
#include "train/replanning.h"
#include "train/trainer.h"

namespace shardfit {
namespace {

// Its parts are members, because a failure must end the process before any of them is destroyed.
class RankRun {
 public:
  RankRun(const RankRequest& request, const Platform& platform)
      : request_(request), prepared_(request.prepared), world_(request.world), platform_(platform) {}

  void run() {
    meet();
    plan_ = request_.plan(share_);
    take_hardware();
    const bool finished = work();
    if (watch_) watch_->leave();
    if (!finished) {
      std::fflush(nullptr);
      _exit(status_after_stop());
    }
    exit_on_signals();  // Whatever this process does next has nothing to save.
  }

  void fail(const std::exception& error) {
    if (watch_) watch_->fail(error);
    request_.fail(error);
  }

 private:
  void meet() {
    const ResourceSettings& resources = prepared_.job.resources;
    const Patience patience{std::chrono::seconds(resources.silence_seconds),
                            std::chrono::seconds(resources.timeout_seconds)};
    ranks_ = std::make_unique<Rendezvous>(world_, patience.work);
    if (world_.local_rank == 0) acknowledge_signals();
    if (world_.size == 1) return;
    watch_.emplace(
        ranks_->world(), patience, [this](const std::string& text) { return ranks_->broadcast(text); }, request_.fail);

    if (world_.listener) return;  // One process has read the inputs, and forked all ranks.
    const std::string job = describe_job(prepared_);
    check_same_job(job, world_.rank, ranks_->broadcast(job));
    share_("agreed");  // Until then, nothing is written.
  }

  // Binding comes first: threads inherit it, and memory lies where it is first touched.
  void take_hardware() {
    RankHardware own = plan_.hardware.ranks[world_.rank];
    const bool on_gpu = plan_.hardware.kind == DeviceKind::kCuda;
    if (!on_gpu) bind_to_cores(world_, own.threads, share_);
    at::set_num_threads(own.threads);  // Whatever OMP_NUM_THREADS torchrun has set.
    // Downloading and tokenising can have taken an hour since the plan looked.
    if (const auto free = on_gpu ? platform_.free_memory(world_) : std::nullopt) own = with_free_memory(own, *free);
    backend_ = platform_.backend(world_, own);
    if (on_gpu) check_ops(own);
    connect();
    if (!on_gpu) return;

    own.taken_at_start = backend_->measured_peak();
    const DType checked_gradient = plan_.placement.gradient;
    plan_ = confirm_plan(plan_, prepared_, own, world_.rank, share_);
    if (plan_.placement.gradient != checked_gradient) check_ops(own);
  }

  void check_ops(const RankHardware& own) const {
    const Placement& placement = plan_.placement;
    const auto gradient = prepared_.trains() ? std::optional(placement.gradient) : std::nullopt;
    platform_.check_ops(own, {prepared_.spec, prepared_.tuning, placement.compute, gradient});
  }

  void connect() {
    if (watch_) {
      watch_->count_exchange();
      collectives_ = std::make_unique<WatchedCollectives>(platform_.connect(*ranks_), *watch_);
    } else {
      collectives_ = std::make_unique<NoCollectives>();
    }
  }

  // Returns false if a signal stopped it.
  bool work() {
    if (!prepared_.trains()) {
      Rank& rank = rank_.emplace(prepared_, plan_, *backend_, *collectives_);
      if (prepared_.job.evaluates_only) {
        evaluate_alone(rank);
      } else {
        rank.load(prepared_.weights, prepared_.weights);
        embedder_.emplace(rank.parts()).write_vectors(prepared_.vectors_file);
      }
      rank.wait_for_all();
      return true;
    }
    const bool finished = trainer_.emplace(prepared_, plan_, *backend_, *collectives_, share_).run();
    trainer_.reset();
    return finished;
  }

  void evaluate_alone(Rank& rank) {
    objective_ = make_objective(rank.parts());
    const Dataset& dataset = prepared_.dataset;
    StepSchedule unused(prepared_.job.batch, dataset.train.sizes(), dataset.train_examples, world_.size);
    const WeightIndex& reference = prepared_.reference ? *prepared_.reference : prepared_.weights;
    objective_->start({unused, {0, 0}, {}, [&] { rank.load(reference, reference); }});
    rank.load(prepared_.weights, prepared_.weights);
    const EvaluationRecord record = timed_evaluation(*objective_, dataset);
    if (world_.rank == 0) report_evaluation(prepared_.job, plan_, record);
  }

  const RankRequest& request_;
  const PreparedJob& prepared_;
  const World& world_;
  const Platform& platform_;

  std::unique_ptr<Rendezvous> ranks_;
  std::optional<Watch> watch_;  // For two ranks or more.
  const ShareText share_ = [this](const std::string& text) {
    if (watch_) watch_->count_exchange();
    return ranks_->share(text);
  };
  Plan plan_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Collectives> collectives_;
  std::optional<Trainer> trainer_;
  std::optional<Rank> rank_;  // In its place, with one of the two below, where nothing is trained.
  std::optional<EmbeddingObjective> embedder_;
  std::unique_ptr<Objective> objective_;
};

}  // namespace

void run_rank(const RankRequest& request, const Platform& platform) {
  RankRun rank(request, platform);
  try {
    rank.run();
  } catch (const c10::DistError& error) {
    rank.fail(LostTouch(error.what_without_backtrace()));
  } catch (const c10::Error& error) {
    rank.fail(RunError(error.what_without_backtrace()));
  } catch (const std::exception& error) {
    rank.fail(error);
  }
}

}  // namespace shardfit
