// The entry of the engine module for CUDA.
#include "cuda/cuda.h"
#include "train/run.h"

void shardfit_train_rank(const shardfit::RankRequest& request) {
  using namespace shardfit;
  run_rank(request, {[](const World& world, const RankHardware& card) {
                       return make_cuda_backend(world.local_rank, card.taken_by_others);
                     },
                     connect_nccl});
}
