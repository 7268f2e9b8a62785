#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAFunctions.h>
#include <fmt/core.h>

#include <string>
#include <vector>

#include "cuda/cuda.h"

// torch 2.14 and 2.15 have both, and 2.16 only the second.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace shardfit {
namespace {

// With asyncOp off, a collective runs on the calling thread's stream, and there is no Work to wait for.
class NcclCollectives : public Collectives {
 public:
  // `name` is the same for the members of one communicator, and for no other.
  NcclCollectives(const Rendezvous& rendezvous, const std::string& name, int rank, int size)
      : Collectives(rank, size), rendezvous_(rendezvous) {
    const at::Device device(at::kCUDA, c10::cuda::current_device());
    const auto options = NcclGroup::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = rendezvous.timeout();
    group_ = c10::make_intrusive<NcclGroup>(rendezvous.store(name), rank, size, options);
    group_->setBoundDeviceId(device);
    group_->eagerConnectSingleDevice(device);
    warm_up(device);
  }

  ~NcclCollectives() override { group_->shutdown(); }

  std::unique_ptr<Collectives> split(const Team& team) override {
    return std::make_unique<NcclCollectives>(rendezvous_,
                                             fmt::format("nccl/{}/{}/{}", team.first, team.stride, team.size),
                                             (rank() - team.first) / team.stride, team.size);
  }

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

  void all_reduce(const Tensor& whole, const Tensor& /*scratch*/) override {
    std::vector<Tensor> tensors{whole};
    c10d::AllreduceOptions options;
    options.asyncOp = false;
    group_->allreduce(tensors, options);
  }

 private:
  // NCCL connects an algorithm, and takes its buffers, when it first picks it, and it picks by kind and size. It should
  // have them all before the free memory is read.
  void warm_up(at::Device device) {
    for (const Bytes shard : {Bytes{4096}, mib(64) / size()}) {
      const Tensor trial = at::zeros({shard.count / 4 * size()}, at::device(device).dtype(at::kFloat));
      NcclCollectives::all_gather(trial);
      NcclCollectives::reduce_scatter(trial, {});
      NcclCollectives::all_reduce(trial, {});
    }
    release_library_memory();
  }

  const Rendezvous& rendezvous_;
  c10::intrusive_ptr<NcclGroup> group_;
};

}  // namespace

std::unique_ptr<Collectives> connect_nccl(const Rendezvous& rendezvous) {
  return std::make_unique<NcclCollectives>(rendezvous, "nccl", rendezvous.world().rank, rendezvous.world().size);
}

}  // namespace shardfit
