// The entry of both engine modules for generating.
#include "infer/cached_model.h"
#include "platform/platform.h"

shardfit::LanguageModel* shardfit_load_model(const shardfit::PreparedJob& prepared,
                                             const shardfit::InferencePlan& plan) {
  using namespace shardfit;
  const Platform& platform = module_platform();
  const RankHardware& device = plan.hardware.ranks.front();
  std::unique_ptr<Backend> backend = platform.backend(World{}, device);
  if (platform.check_ops) platform.check_ops(device, {prepared.spec, prepared.tuning, plan.shape.compute, {}});
  return make_cached_model(prepared, plan, std::move(backend)).release();
}
