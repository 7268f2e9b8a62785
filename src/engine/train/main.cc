// The entry of the engine module for CPUs.
#include "platform/platform.h"
#include "train/run.h"

const shardfit::Platform& shardfit::module_platform() {
  static const Platform platform{
      [](const World& /*world*/, const RankHardware& /*hardware*/) { return make_cpu_backend(); }, connect_cpus};
  return platform;
}

void shardfit_train_rank(const shardfit::RankRequest& request) {
  shardfit::run_rank(request, shardfit::module_platform());
}
