#include "train/run.h"

#include <ATen/Parallel.h>

#include <optional>

#include "train/trainer.h"

namespace shardfit {

void run_rank(const RankRequest& request, const Platform& platform) {
  // Declared outside the try block, because a failure must end the process before any of them is destroyed.
  std::optional<Rendezvous> rendezvous;
  Plan plan;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collectives> collectives;
  std::optional<Trainer> trainer;
  std::optional<Rank> embedder;
  try {
    const World& world = request.world;
    Rendezvous& ranks = rendezvous.emplace(world, std::chrono::seconds(request.prepared.job.resources.timeout_seconds));
    plan = request.plan([&ranks](const std::string& text) { return ranks.share(text); });
    at::set_num_threads(plan.hardware.ranks[world.rank].threads);  // Whatever OMP_NUM_THREADS torchrun has set.
    backend = platform.backend(world, plan.hardware.ranks[world.rank]);
    collectives = world.size == 1 ? std::make_unique<NoCollectives>() : platform.connect(ranks);
    if (request.prepared.vectors_file.empty()) {
      trainer.emplace(request.prepared, plan, *backend, *collectives).run();
    } else {
      embedder.emplace(request.prepared, plan, *backend, *collectives).write_vectors();
    }
  } catch (const c10::Error& error) {
    request.fail(RunError(error.what_without_backtrace()));
  } catch (const std::exception& error) {
    request.fail(error);
  }
}

}  // namespace shardfit
