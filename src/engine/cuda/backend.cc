#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "cuda/card.h"
#include "cuda/cuda.h"
#include "cuda/gpu.h"
#include "cuda/nearby_cores.h"
#include "cuda/waits.h"
#include "device/pinned.h"
#include "ops/fused.h"

namespace shardfit {
namespace {

class CudaMarker : public DeviceMarker {
 public:
  // Without the blocking flag a waiting thread would spin, on a core that the host update needs.
  explicit CudaMarker(bool timed)
      : event_(cudaEventBlockingSync | (timed ? cudaEventDefault : cudaEventDisableTiming)) {
    event_.record(c10::cuda::getCurrentCUDAStream());
  }
  void block_stream() override { event_.block(c10::cuda::getCurrentCUDAStream()); }
  void block_host() override {
    report_wait_for(number_);
    event_.synchronize();
  }
  double seconds_since(const DeviceMarker& earlier) const override {
    return static_cast<const CudaMarker&>(earlier).event_.elapsed_time(event_) / 1e3;
  }

 private:
  c10::cuda::CUDAEvent event_;
  const int64_t number_ = number_next_mark();
};

// Pages that the driver has been given, in the pieces of device/pinned.h. PyTorch's own pinned allocator would round
// their size up to a power of two.
class PinnedPages {
 public:
  explicit PinnedPages(Tensor pages) : pages_(std::move(pages)) {}
  ~PinnedPages() {
    for (void* piece : pieces_) cudaHostUnregister(piece);
  }
  PinnedPages(const PinnedPages&) = delete;
  PinnedPages& operator=(const PinnedPages&) = delete;

  void pin() {
    for (const Tensor& piece : pages_.split(kPinnedPiece.count)) {
      const cudaError_t result = cudaHostRegister(piece.data_ptr(), piece.nbytes(), cudaHostRegisterPortable);
      if (result != cudaSuccess) {
        cudaGetLastError();  // Or the next kernel launch would report it.
        throw DoesNotFit(
            fmt::format("cannot pin {} of host memory: {}. Give a lower --host-memory and an --offload-dir.",
                        format_bytes({pages_.numel()}), cudaGetErrorString(result)));
      }
      pieces_.push_back(piece.data_ptr());
    }
  }

 private:
  Tensor pages_;
  std::vector<void*> pieces_;
};

Tensor pin(const Tensor& pages) {
  const auto pinned = std::make_shared<PinnedPages>(pages);
  pinned->pin();
  return at::from_blob(
      pages.data_ptr(), pages.sizes(), [pinned](void* /*address*/) {}, at::kByte);
}

std::vector<int> cpus_near_card(int device) {
  return environment("SHARDFIT_BIND") == "0" ? std::vector<int>()
                                             : cpus_near(bus_id_of(device), "/sys/bus/pci/devices");
}

class CudaBackend : public Backend {
 public:
  CudaBackend(const World& world, const RankHardware& card)
      : device_(static_cast<c10::DeviceIndex>(world.local_rank)),
        taken_by_others_(card.taken_by_others),
        nearby_cpus_(cpus_near_card(device_)) {
    // The rank's threads stay beside its memory, unless the node's cards are so uneven that they would crowd there.
    int neighbours = 0;
    for (int other = 0; other < world.local_size; ++other) neighbours += cpus_near_card(other) == nearby_cpus_ ? 1 : 0;
    binding_.emplace(nearby_cpus_, neighbours * card.threads);

    at::globalContext().lazyInitDevice(at::kCUDA);
    C10_CUDA_CHECK(cudaSetDevice(device_));
    if (environment("SHARDFIT_FUSED_KERNELS") != "0" && environment("SHARDFIT_PORTABLE_OPS") != "1") {
      ops::fused::install(cuda_gpu());
    }
    report_waits_if_asked();
  }

  void attach_thread(bool device_queue) override {
    // A new thread starts on device 0 and the default stream, and has no context: cuBLAS would warn of that.
    C10_CUDA_CHECK(cudaSetDevice(device_));
    set_thread_role(device_queue ? ThreadRole::kQueuesWork : ThreadRole::kWorksOnHost);
    if (device_queue) take_stream(/*urgent=*/false);
  }

  // A collective's few blocks would otherwise wait behind a product that fills the card, and all ranks with them.
  void prioritize_queue() override { take_stream(/*urgent=*/true); }

  // Attention's temporaries change size with every pass, and the caching allocator would take a new segment for each
  // record. It cuts them all out of this one instead, which it keeps for the calling stream.
  void reserve_temporaries(Bytes size) override { device_bytes(size); }

  std::unique_ptr<DeviceMarker> mark(bool timed) override { return std::make_unique<CudaMarker>(timed); }

  Tensor allocate(Tier tier, Bytes size) override {
    if (tier == Tier::kHost) {
      const OnCpus first_touch(nearby_cpus_);
      return pin(map_pages(size));
    }
    Tensor arena = device_bytes(size).zero_();
    c10::cuda::device_synchronize();  // Pool streams do not wait for the default stream, which zeroes it.
    return arena;
  }

  // Of the whole card, less what was in use before the run. The caching allocator gives nothing back, so a reading
  // between steps includes their peak.
  Bytes measured_peak() override {
    std::size_t free = 0;
    std::size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    return peak_ = std::max(peak_, Bytes{static_cast<int64_t>(total - free)} - taken_by_others_);
  }

 private:
  void take_stream(bool urgent) const {
    c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(urgent, device_));
  }

  Tensor device_bytes(Bytes size) const {
    try {
      return at::empty({size.count}, at::TensorOptions(at::kByte).device(at::kCUDA, device_));
    } catch (const c10::OutOfMemoryError&) {
      throw DoesNotFit(fmt::format(
          "GPU {} no longer has the {} that the plan needs. Stop what has taken it, or give a lower --device-memory.",
          static_cast<int>(device_), format_bytes(size)));
    }
  }

  const c10::DeviceIndex device_;
  const Bytes taken_by_others_;
  const std::vector<int> nearby_cpus_;
  std::optional<OnCpus> binding_;
  Bytes peak_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(const World& world, const RankHardware& card) {
  return std::make_unique<CudaBackend>(world, card);
}

void release_library_memory() {
  c10::cuda::device_synchronize();
  at::cuda::clearCublasWorkspaces();
  c10::cuda::CUDACachingAllocator::emptyCache();
}

}  // namespace shardfit
