#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "cuda/cuda.h"
#include "cuda/gpu.h"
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
  void block_host() override { event_.synchronize(); }
  double seconds_since(const DeviceMarker& earlier) const override {
    return static_cast<const CudaMarker&>(earlier).event_.elapsed_time(event_) / 1e3;
  }

 private:
  c10::cuda::CUDAEvent event_;
};

// PyTorch's own pinned allocator rounds sizes up to a power of two.
Tensor pin(const Tensor& pages) {
  const cudaError_t result = cudaHostRegister(pages.data_ptr(), pages.nbytes(), cudaHostRegisterPortable);
  if (result != cudaSuccess) {
    cudaGetLastError();  // Or the next kernel launch would report it.
    throw DoesNotFit(fmt::format("cannot pin {} of host memory: {}. Give a lower --host-memory and an --offload-dir.",
                                 format_bytes({pages.numel()}), cudaGetErrorString(result)));
  }
  // The deleter holds `pages`, so they are unmapped after they are unregistered.
  return at::from_blob(
      pages.data_ptr(), pages.sizes(), [pages](void* address) { cudaHostUnregister(address); }, at::kByte);
}

class CudaBackend : public Backend {
 public:
  CudaBackend(int device, Bytes taken_by_others)
      : device_(static_cast<c10::DeviceIndex>(device)), taken_by_others_(taken_by_others) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    attach_thread(/*device_queue=*/false);
    if (environment("SHARDFIT_FUSED_KERNELS") != "0" && environment("SHARDFIT_PORTABLE_OPS") != "1") {
      ops::fused::install(cuda_gpu());
    }
    if (environment("SHARDFIT_REPORT_WAITS") == "1") {
      c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
    }
  }

  void attach_thread(bool device_queue) override {
    // A new thread starts on device 0 and the default stream, and has no context: cuBLAS would warn of that.
    C10_CUDA_CHECK(cudaSetDevice(device_));
    if (device_queue) c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device_));
  }

  std::unique_ptr<DeviceMarker> mark(bool timed) override { return std::make_unique<CudaMarker>(timed); }

  Tensor allocate(Tier tier, Bytes size) override {
    if (tier == Tier::kHost) return pin(map_pages(size));
    try {
      Tensor arena = at::zeros({size.count}, at::TensorOptions(at::kByte).device(at::kCUDA, device_));
      c10::cuda::device_synchronize();  // Pool streams do not wait for the default stream, which zeroes it.
      return arena;
    } catch (const c10::OutOfMemoryError&) {
      throw DoesNotFit(fmt::format(
          "GPU {} no longer has the {} that the plan needs. Stop what has taken it, or give a lower --device-memory.",
          static_cast<int>(device_), format_bytes(size)));
    }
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
  c10::DeviceIndex device_;
  Bytes taken_by_others_;
  Bytes peak_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int device, Bytes taken_by_others) {
  return std::make_unique<CudaBackend>(device, taken_by_others);
}

void release_library_memory() {
  c10::cuda::device_synchronize();
  at::cuda::clearCublasWorkspaces();
  c10::cuda::CUDACachingAllocator::emptyCache();
}

}  // namespace shardfit
