// The entry of the engine module for CPUs.
#include "train/run.h"

void shardfit_train_rank(const shardfit::RankRequest& request) {
  using namespace shardfit;
  run_rank(request,
           {[](const World& /*world*/, const RankHardware& /*hardware*/) { return make_cpu_backend(); }, connect_gloo});
}
