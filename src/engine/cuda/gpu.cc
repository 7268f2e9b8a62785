#include "cuda/gpu.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>
#include <fmt/core.h>

#include <map>
#include <mutex>
#include <string_view>

#include "cuda/compiler.h"
#include "cuda/shared_library.h"

namespace shardfit {
namespace {

using ops::fused::Launch;

// The driver's library is on no machine without a GPU, so it is not linked. None of these has a _v2.
struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  decltype(&cuModuleLoadData) load_module = SHARDFIT_FUNCTION_OF(library, cuModuleLoadData);
  decltype(&cuModuleGetFunction) get_function = SHARDFIT_FUNCTION_OF(library, cuModuleGetFunction);
  decltype(&cuLaunchKernel) launch = SHARDFIT_FUNCTION_OF(library, cuLaunchKernel);
  decltype(&cuGetErrorString) describe = SHARDFIT_FUNCTION_OF(library, cuGetErrorString);
};

class CudaGpu : public ops::fused::Gpu {
 public:
  DeviceKind memory() const override { return DeviceKind::kCuda; }
  int most_blocks() const override { return most_blocks_; }

  void launch(const Launch& launch) override {
    // The driver needs the device's context to be the thread's current one. c10's set_device() skips that for device 0.
    thread_local const cudaError_t bound = cudaSetDevice(device_);
    C10_CUDA_CHECK(bound);
    void* arguments = const_cast<void*>(launch.arguments);
    check(driver_.launch(function_for(launch), launch.blocks, 1, 1, launch.threads, 1, 1, /*sharedMemBytes=*/0,
                         c10::cuda::getCurrentCUDAStream(device_).stream(), &arguments, /*extra=*/nullptr),
          "launch", launch);
  }

 private:
  static constexpr int kBlocksPerMultiprocessor = 32;  // As many as one holds of the smallest blocks.

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, which, device_));
    return value;
  }

  void check(CUresult result, std::string_view action, const Launch& launch) const {
    if (result == CUDA_SUCCESS) return;
    const char* text = nullptr;
    driver_.describe(result, &text);
    throw RunError(fmt::format("cannot {} the kernel {}: {}", action, launch.kernel, text ? text : "unknown error"));
  }

  // Modules are never unloaded: at exit the driver may be gone before this object is.
  CUfunction function_for(const Launch& launch) {
    const std::lock_guard lock(mutex_);
    CUfunction& function = functions_[{launch.kernel, launch.type}];
    if (function == nullptr) {
      CUmodule module = nullptr;
      check(driver_.load_module(&module, compile_kernel(launch, compute_capability_).data()), "load", launch);
      check(driver_.get_function(&function, module, kKernelEntry), "find", launch);
    }
    return function;
  }

  const Driver driver_;
  const c10::DeviceIndex device_ = c10::cuda::current_device();
  const int most_blocks_ = kBlocksPerMultiprocessor * attribute(cudaDevAttrMultiProcessorCount);
  const int compute_capability_ =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  std::mutex mutex_;
  std::map<std::pair<std::string_view, DType>, CUfunction> functions_;
};

}  // namespace

ops::fused::Gpu* cuda_gpu() {
  if (!built_with_fused_kernels()) return nullptr;
  static CudaGpu gpu;
  return &gpu;
}

}  // namespace shardfit
