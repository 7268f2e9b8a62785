#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAFunctions.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "cuda/cuda.h"

namespace shardfit {
namespace {

// With asyncOp off, a collective runs on the calling thread's stream, and returns no Work to wait for.
class NcclCollectives : public Collectives {
 public:
  explicit NcclCollectives(const Rendezvous& rendezvous)
      : Collectives(rendezvous.world().rank, rendezvous.world().size) {
    const at::Device device(at::kCUDA, c10::cuda::current_device());
    const auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = rendezvous.timeout();
    group_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(rendezvous.store("nccl"), rank(), size(), options);
    group_->setBoundDeviceId(device);
    group_->eagerConnectSingleDevice(device);
    // NCCL takes its buffers at the first collective, and should have them before the arena is made.
    const Tensor trial = at::zeros({int64_t{1024} * size()}, at::device(device).dtype(at::kFloat));
    NcclCollectives::all_gather(trial);
    NcclCollectives::reduce_scatter(trial, {});
    c10::cuda::device_synchronize();
  }

  ~NcclCollectives() override { group_->shutdown(); }

  void all_gather(const Tensor& whole) override {
    Tensor all = whole;
    Tensor own = shard(whole, rank());
    c10d::AllgatherOptions options;
    options.asyncOp = false;
    group_->_allgather_base(all, own, options);
  }

  void reduce_scatter(const Tensor& whole, const Tensor& /*scratch*/) override {
    Tensor all = whole;
    Tensor own = shard(whole, rank());
    c10d::ReduceScatterOptions options;
    options.asyncOp = false;
    group_->_reduce_scatter_base(own, all, options);
  }

 private:
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> group_;
};

}  // namespace

std::unique_ptr<Collectives> connect_nccl(const Rendezvous& rendezvous) {
  return std::make_unique<NcclCollectives>(rendezvous);
}

}  // namespace shardfit
