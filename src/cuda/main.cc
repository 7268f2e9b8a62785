// The entry of the engine module for CUDA.
#include "cuda/cuda.h"
#include "train/run.h"

void shardfit_train_rank(const shardfit::RankRequest& request) {
  using namespace shardfit;
  run_rank(request, {[](const World& world) { return make_cuda_backend(world.local_rank); }, connect_nccl});
}
