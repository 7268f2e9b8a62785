// The entries of the engine module for CUDA.
#include <ATen/Context.h>
#include <c10/cuda/CUDAFunctions.h>

#include "cuda/card.h"
#include "cuda/cuda.h"
#include "cuda/gpu.h"
#include "cuda/start_check.h"
#include "platform/platform.h"
#include "train/run.h"

const shardfit::Platform& shardfit::module_platform() {
  static const Platform platform{
      .backend = make_cuda_backend,
      .connect = connect_nccl,
      .check_ops =
          [](const RankHardware& card, const OpUse& job) {
            check_ops_at_start({at::kCUDA, c10::cuda::current_device()}, job, card.compute_capability);
            release_library_memory();  // It is the default stream's, which no op runs on from here.
          },
      .free_memory = [](const World& world) { return free_memory_of(world.local_rank); }};
  return platform;
}

void shardfit_train_rank(const shardfit::RankRequest& request) {
  shardfit::run_rank(request, shardfit::module_platform());
}

// For the ops' tests, which then run the fused kernels on the card.
extern "C" shardfit::ops::fused::Gpu* shardfit_gpu() {
  at::globalContext().lazyInitDevice(at::kCUDA);
  return shardfit::cuda_gpu();
}
